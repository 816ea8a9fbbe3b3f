"""Gathers the findings into a report: the verdict, blind spots and inventories.
It may import every other room of `diagnose`."""
