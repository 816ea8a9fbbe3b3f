"""What GPU drivers say of their devices and of who uses them.
It may import the other probes."""
