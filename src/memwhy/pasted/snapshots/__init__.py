"""Readers of tools that show one moment, one tool a file. Repeated snapshots make a series."""
