"""The cases follow conda's "Package specification": version ordering and match specifications."""

import pytest

from memwhy.bisect.matchspec import matches, split


@pytest.mark.parametrize(
    ("spec", "good", "bad"),
    [
        ("hdf5 >=1.14.3,<1.14.4.0a0", "1.14.3", "1.14.4"),
        ("hdf5 >=1.10.6,<1.10.7.0a0 nompi_*", "1.10.6", "1.9.9"),
        ("python_abi 3.1.*", "3.1", "3.10"),
        ("openssl >=1.1.1l,<1.1.2a", "1.1.1w", "1.1.1k"),
        ("jpeg >=9e,<10a", "9f", "10"),
        ("x 1.0|1.4*", "1.4.2", "1.0.1"),
        ("x==1.1", "1.1.0", "1.1.post1"),
        ("x !=2.*", "3", "2.5"),
        ("x ~=1.4.2", "1.4.9", "1.5"),
        ("x264 >= 1!161, <1!165", "1!164.3095", "2024"),
    ],
)
def test_versions(spec, good, bad):
    wanted = split(spec)[1]
    assert (matches(wanted, good, "nompi_h1"), matches(wanted, bad, "nompi_h1")) == (True, False)


def test_names_and_builds():
    assert split("libgcc-ng") == ("libgcc-ng", "")
    assert matches("", "1", "0")
    assert not matches("* mpi_*", "1", "nompi_h1")
