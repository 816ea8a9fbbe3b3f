"""Statistics on curves: floors, trends and phases. Nothing here is specific to memory.

This package may import `model.series`, and no other part of memwhy.
"""
