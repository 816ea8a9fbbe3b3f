"""Keeps secrets out: `secrets` masks the likely ones as text comes in, and `harmless` masks all
else that could be one in what is made to be passed on. It imports nothing of memwhy's."""
