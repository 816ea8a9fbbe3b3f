"""Turns judged accounts and other evidence into `Finding`s: a cause, its figures and its cure.

Each module builds one kind of finding, and `catalogue` runs them all. They may import `accounting`,
`accounts`, `series` and `judge`, but not `report`.
"""
