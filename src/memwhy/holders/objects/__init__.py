"""Decodes heap blocks into named objects: CPython's, native code's and PyTorch's."""
