"""Moved to `parts` and `terminal`."""

from memwhy.render.parts import Headline, Paragraph, Section, Table
from memwhy.render.terminal import busy, plain_text, print_sections

headline, paragraph, table = Headline, Paragraph, Table
__all__ = ["Section", "busy", "headline", "paragraph", "plain_text", "print_sections", "table"]
