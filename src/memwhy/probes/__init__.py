"""Readers of facts about processes and the host, with one source in each file.

Probes measure, and do not judge. They import only each other, `masking`, `device`, `units` and
`errors`.
"""
