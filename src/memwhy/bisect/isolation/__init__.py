"""Keeps a trial away from the user's checkout and environments, and gives it the copies.

The kernel protects the originals, with `mounts` or else `landlock`. `sandbox` decides what to
protect. The package may import only `errors`, because `confinement` is loaded in the job's parent,
just before the job starts.
"""
