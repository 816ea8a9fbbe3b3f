"""Moved to `memwhy.masking.secrets`."""

from memwhy.masking.secrets import mask_command, mask_text

__all__ = ["mask_command", "mask_text"]
