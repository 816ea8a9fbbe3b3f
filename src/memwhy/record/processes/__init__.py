"""Which processes belong to the job, and what is known of each so far.
It may import `helpers` and `launch`."""
