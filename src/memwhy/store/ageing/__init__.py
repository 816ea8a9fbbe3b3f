"""Keeps a long recording small, by summarising old readings ever more coarsely.

This package may import the store's `records`, `blocks` and `layout`.
"""
