"""Works out where a job's memory is: by kind, by allocating line, at the peak, and against limits.

Nothing here decides whether growth is a problem. This package may import `series` and `estimate`.
"""
