"""Keeps a trial away from the user's checkout and environments, and gives it the copies.
It may import only `errors`: `confinement` runs in the job's parent, just before the job."""
