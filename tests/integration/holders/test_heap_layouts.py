"""What is in use in glibc's heaps, and what is free."""

from support.keepers import check_glibc_heaps


def test_fastbins_are_free_and_arenas_and_mapped_blocks_are_in_use(build):
    check_glibc_heaps(build("freed.c"))
