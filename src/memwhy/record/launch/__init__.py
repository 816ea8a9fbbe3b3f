"""The supervisor, which is the job's parent: it starts the job, passes on its signals, and has the
report printed. This code runs before the job does, so it imports only the cheapest modules, and no
other sub-package of `record`."""
