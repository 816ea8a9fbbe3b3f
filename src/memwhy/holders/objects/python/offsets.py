"""Where CPython keeps the fields that are in the same place in every supported version. Those
that move are in layouts.json. scan/objects.c is given these by name, in lower case."""

OBJECT_TYPE, OBJECT_SIZE = 8, 16

TYPE_NAME, TYPE_BASIC_SIZE, TYPE_ITEM_SIZE, TYPE_FLAGS, TYPE_WEAK_OFFSET = 24, 32, 40, 168, 208
TYPE_MEMBERS, TYPE_BASE, TYPE_DICT, TYPE_DICT_OFFSET, TYPE_MRO = 240, 256, 264, 288, 344
STATIC_TYPE_BYTES = 400
INLINE_VALUES, MANAGED_WEAKREF, MANAGED_DICT = 1 << 2, 1 << 3, 1 << 4
IS_HEAP_TYPE, HAS_GC, IS_METATYPE = 1 << 9, 1 << 14, 1 << 31
# Where the dict of an instance stands before it, and in 3.11 its values.
MANAGED_DICT_OFFSET, MANAGED_VALUES_OFFSET, MANAGED_BYTES = -24, -32, 16

TEXT_STATE, IS_COMPACT, IS_ASCII = 32, 0x20, 0x40
BYTES_DATA = 32
INT_DIGITS, DIGIT_BITS, FLOAT_VALUE = 24, 30, 16
LIST_ITEMS, LIST_BYTES = 24, 40
DICT_KEYS, DICT_VALUES, DICT_BYTES = 32, 40, 48
KEYS_SIZES = 8  # the word that gives the size of a dict's index, and the kind of its entries
SET_FILL, SET_USED, SET_MASK, SET_TABLE, SET_BYTES = 16, 24, 32, 40, 192
DEQUE_LEFT, DEQUE_RIGHT, DEQUE_LEFT_INDEX, DEQUE_RIGHT_INDEX = 24, 32, 40, 48
DEQUE_CAPACITY, DEQUE_BLOCK_ITEMS = 64, 64
WEAK_REFERENT, WEAK_CALLBACK, WEAK_BYTES = 16, 24, 56
CELL_VALUE, BUFFER_DATA, METHOD_DEFINITION = 16, 24, 16

# These structs have no header to take them from. Tests read them in every version.
CACHE_DICT, CACHE_CAPACITY = 72, 96
QUEUE_LIST, QUEUE_TAKEN, QUEUE_RING_COUNT = 32, 40, 56
NDARRAY_RANK, NDARRAY_SHAPE = 24, 32
NDARRAY_DATA, NDARRAY_BASE, NDARRAY_DTYPE, DTYPE_KIND = 16, 48, 56, 24


def keys_count(minor: int) -> int:
    """Where a dict's keys say how many entries they have used. Their index follows that word."""
    return 24 if minor >= 11 else 32
