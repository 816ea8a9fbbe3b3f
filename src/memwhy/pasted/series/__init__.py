"""Readers of sizes over time or steps, one layout a file, and the column handling they share."""
