"""The quantities that are read together, each as a typed column. docs/format.md defines them.

Sizes are bytes. A column that a recording lacks is an empty series: unknown, not zero.
"""

from memwhy.model.series import Column, Readings


class ProcessMemory(Readings):
    """One process, from the quick look at its `status`."""

    anonymous = Column()
    file = Column()
    shared = Column()
    swapped = Column()
    virtual = Column()
    threads = Column()
    cpu_ms = Column()  # used so far, by all its threads
    stopped = Column()  # 1 if it has not run since the reading before, as it is stopped or frozen


class Detail(Readings):
    """One process, from its `smaps`, which are read less often."""

    pss = Column()
    private = Column()
    inherited = Column()
    main_heap = Column()
    thread_heaps = Column()
    stacks = Column()
    shared_size = Column()
    shared_resident = Column()
    mappings = Column()
    anonymous_pss = Column()
    shared_pss = Column()
    largest = Column()
    low_anonymous = Column("low")
    gpu_driver = Column()
    gpu_pinned = Column()
    lazy_free = Column()  # given back with MADV_FREE, and not yet taken by the kernel


class TracedHeap(Readings):
    """One process, from its tracer's samples."""

    blocks = Column()
    objects = Column()
    pymalloc = Column()
    mappings = Column()
    interval = Column()
    free = Column()


class JobTotals(Readings):
    """The job on one host, with each shared page counted once."""

    total = Column()
    processes = Column()
    segments = Column()
    segment_count = Column()
    segment_size = Column()
    steps = Column()


class HostUsage(Readings):
    available = Column()
    free = Column()
    shared = Column()
    cached = Column()
    dev_shm = Column()
    oom_kills = Column()
    cgroup_used = Column()
    cgroup_held = Column()
    cgroup_oom_kills = Column()
    cgroup_ooms = Column()
    throttle_held = Column()  # what stands against memory.high
    throttle_events = Column()
    cgroup_swap_free = Column()  # what it may still swap out, once it is at its limit
    # Only pasted text has these.
    total = Column()
    used = Column()
    anonymous = Column()
    kernel = Column()


class GpuUsage(Readings):
    """A device. What one process has on it is only `used`."""

    used = Column()
    free = Column()
    outside = Column()
    unknown = Column()


class CudaUsage(Readings):
    """What one process has in use on one CUDA device: tensors, or else its direct allocations."""

    used = Column()
    least = Column()  # since the reading before, if the process is traced
    most = Column()
    reserved = Column()  # by the framework's allocator; negative if that is unknown
    interval = Column()


class Entries(Readings):
    """A growing container's length, and 1 from when it was first seen to lose an entry."""

    entries = Column()
    removed = Column()


class Census(Readings):
    """Each count of a heap's blocks. It is `conclusive`, or 1, if a steady gain would have been
    named by then."""

    live = Column()
    conclusive = Column()


class Malloc(Readings):
    """Resident bytes in the heaps of glibc's malloc, from a sample of their chunk headers."""

    free = Column()
    live = Column()
