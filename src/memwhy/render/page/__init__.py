"""Builds the HTML page: one file that works offline, with its scripts and data inline.

`report` and `comparison` each make a page through `template`. Text from the job cannot become
markup, as Jinja escapes it and the scripts set only `textContent`.
"""
