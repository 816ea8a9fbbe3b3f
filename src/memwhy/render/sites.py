"""Moved to `description.sites`."""

from memwhy.render.description.sites import site_parts as site_lines

__all__ = ["site_lines"]
