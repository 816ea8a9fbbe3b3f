"""Readers of out-of-memory errors and kill reports, one tool a file."""
