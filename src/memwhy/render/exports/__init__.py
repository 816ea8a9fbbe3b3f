"""A recording in other tools' formats, one a file. Each has `export(job, report, mask)`, and
`is_own(path)`, which knows an earlier export of its kind."""
