"""Searches over trials for the commit, release or difference at fault. Nothing here prints.
It may import `comparison`, `record` and all below them."""
