"""Verdicts while the job runs, and what they set off: hooks and metrics. It reads the recording
from a process of its own, and may import `record`, `render` and all below them."""
