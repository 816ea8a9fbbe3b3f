"""Where a heap's bytes come from. `Memory` is the interface, and a live process implements it."""
