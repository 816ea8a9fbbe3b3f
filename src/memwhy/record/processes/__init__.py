"""Which processes belong to the job, and what is known of each so far. Of `record`, this package
may import only `helpers` and `launch`."""
