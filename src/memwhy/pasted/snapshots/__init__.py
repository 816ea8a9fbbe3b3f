"""Readers of what a tool shows of one moment, one tool a file. Repeated, that is a series.
They may import the files beside this folder, and the model."""
