"""The notes that mark the stages of a service's life. These words are on disk.

A process's notes come from watching its sockets. A host's come from the job's `sd_notify` messages,
and from the signal that asks the job to stop.
"""

TOPIC = "lifecycle"
STARTING, READY, STOPPING = "starting", "ready", "stopping"
# A process's notes on this topic say, at each change, whether it is importing its application.
LOADING_TOPIC = "loading"
# A process that is this old is judged like any other: it may never say that it is ready.
LONGEST_START_UP_S = 600
