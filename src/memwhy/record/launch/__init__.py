"""The job's parent: starting it, its signals and environment, and who prints the report.
It runs before the job does, so it imports only the cheapest modules and no other room."""
