"""Supplies a heap's bytes. `Memory` is the interface, and `LiveProcess` and `CoreFile` implement
it. The other modules work out what the mappings are."""
