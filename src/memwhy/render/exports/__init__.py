"""Exports a recording in other tools' formats, one module a format.

Each has `export(job, report, mask)`, which returns the file's bytes, and `is_own(path)`, which
recognises an earlier export so that only such a file is overwritten.
"""
