"""Readers of what a tool says once memory has run out, one tool a file.
They may import the files beside this folder, and the model."""
