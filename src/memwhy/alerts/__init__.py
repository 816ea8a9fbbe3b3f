"""Gives verdicts while the job runs, and acts on them with hooks and metrics.

The work is done in a process of its own, `monitor.py`, which reads the growing recording. This
package may import `record`, `render` and all below them.
"""
