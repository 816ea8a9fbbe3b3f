"""What a block is and what it points to: CPython's objects, and native code's."""
