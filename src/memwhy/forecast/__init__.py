"""Predicts the peak of a larger run from two or more small ones, for `memwhy forecast`.

Start at `predict`. Nothing here reads the machine or prints. The package may import `comparison`,
`diagnose` and `model`.
"""
