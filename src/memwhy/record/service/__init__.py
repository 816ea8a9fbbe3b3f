"""The recorder process: its schedule, following the job, and which processes get records.
It may import every other room of `record`."""
