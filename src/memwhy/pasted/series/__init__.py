"""Readers of sizes over time or steps, one layout a file, and what a column's name means.
They may import the files beside this folder, and the model."""
