"""What an allocator's heaps hold."""

from memwhy.model.series import Column, Readings


class Malloc(Readings):
    """Resident bytes in the heaps of glibc's malloc, from a sample of their chunk headers."""

    free = Column()
    live = Column()
