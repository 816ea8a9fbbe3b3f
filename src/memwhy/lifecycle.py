"""The notes that mark the stages of a service's life. These words are on disk.

A process's notes come from its sockets. A host's come from the job's `sd_notify` messages, and from
the signal that asks it to stop.
"""

TOPIC = "lifecycle"
STARTING, READY, STOPPING = "starting", "ready", "stopping"
