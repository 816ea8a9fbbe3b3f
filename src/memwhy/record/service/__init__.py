"""The recorder process: its main loop, polling the job, and choosing which processes get records.
This package may import every other sub-package of `record`."""
