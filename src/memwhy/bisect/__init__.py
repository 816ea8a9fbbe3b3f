"""Runs a job again: to search for the commit, release or difference at fault, or to try cures.
Nothing here prints. It may import `comparison`, `record` and all below them."""
