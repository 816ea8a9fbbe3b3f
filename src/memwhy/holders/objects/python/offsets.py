"""The offsets and flags of CPython that are the same in nearly every supported version.

Those that move are in layouts.json. shapes.py passes the constants and the `Offsets` below to
scan/objects.c by name, in lower case, so a rename must reach `PYTHON_FIELDS` in scan/scan.h.
"""

# Bits of `tp_flags`.
INLINE_VALUES, MANAGED_WEAKREF, MANAGED_DICT = 1 << 2, 1 << 3, 1 << 4
IS_HEAP_TYPE, HAS_GC, IS_METATYPE = 1 << 9, 1 << 14, 1 << 31
# The bytes before an instance for its managed dict, and in 3.11 the offset of its values' pointer.
MANAGED_BYTES, MANAGED_VALUES_OFFSET = 16, -32
DIGIT_BITS, DEQUE_BLOCK_ITEMS = 30, 64
KEYS_SIZES = 8  # the word that gives the size of a dict's index, and the kind of its entries


class Offsets:
    """Offsets in bytes from the start of an object, whose header is longer if free-threaded. A name
    that ends in `_bytes` is the size of that type's fixed part."""

    def __init__(self, minor: int, is_free_threaded: bool) -> None:
        head = 32 if is_free_threaded else 16
        self.object_type, self.object_size = head - 8, head
        self.managed_dict_offset = -8 if is_free_threaded else -24

        self.type_name, self.type_basic_size, self.type_item_size = head + 8, head + 16, head + 24
        self.type_flags, self.type_weak_offset = head + 152, head + 192
        self.type_members, self.type_base, self.type_dict = head + 224, head + 240, head + 248
        self.type_dict_offset, self.type_mro = head + 272, head + 328
        self.static_type_bytes = head + 384

        # A str's state has the width of its characters in three bits, and then two flags.
        self.text_state, self.char_bytes_bit = head + 16, 8 if is_free_threaded else 2
        self.is_compact, self.is_ascii = 8 << self.char_bytes_bit, 16 << self.char_bytes_bit
        self.bytes_data, self.int_digits, self.float_value = head + 16, head + 8, head
        self.list_items, self.list_bytes = head + 8, head + 24
        self.dict_keys, self.dict_values, self.dict_bytes = head + 16, head + 24, head + 32
        # `dk_nentries` in a dict's keys. The hash index follows that word.
        self.keys_count = 24 if minor >= 11 else 32
        self.keys_index = self.keys_count + 8
        self.set_fill, self.set_used, self.set_mask = head, head + 8, head + 16
        self.set_table, self.set_bytes = head + 24, head + 176
        self.deque_left, self.deque_left_index = head + 8, head + 24
        self.deque_capacity = head + 48
        self.weak_referent, self.weak_callback, self.weak_bytes = head, head + 8, head + 40
        self.cell_value = self.method_definition = self.capsule_pointer = head
        self.buffer_data = head + 8

        # No header file defines these structs, so tests check the offsets in every version.
        self.cache_dict, self.cache_capacity = head + 56, head + 80
        self.queue_list, self.queue_taken, self.queue_ring_count = head + 16, head + 24, head + 40
        self.ndarray_data, self.ndarray_rank, self.ndarray_shape = head, head + 8, head + 16
        self.ndarray_base, self.ndarray_dtype, self.dtype_kind = head + 32, head + 40, head + 8
