"""One source of facts a file. Probes measure; they do not judge.
They import only each other, `units` and `errors`."""
