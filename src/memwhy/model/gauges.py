"""The gauges: groups of quantities that are read together. docs/format.md defines each column.

Sizes are bytes. A column that a recording lacks is an empty series: unknown, not zero.
"""

from memwhy.model.series import Column, Readings


class ProcessMemory(Readings):
    """One process's sizes and CPU time, which are cheap to read from /proc at every poll."""

    anonymous = Column()
    file = Column()
    shared = Column()
    swapped = Column()
    virtual = Column()
    threads = Column()
    cpu_ms = Column()  # used so far, by all its threads
    stopped = Column()  # 1 if it has not run since the reading before, as it is stopped or frozen


class Detail(Readings):
    """One process's sizes from /proc/PID/smaps, which is costly and so is read less often."""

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
    """One process's heap totals from the tracer, and its sampling `interval` in bytes."""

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
    """The memory of the whole host, and of the job's cgroup."""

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
    throttle_held = Column()  # the usage that counts against memory.high
    throttle_events = Column()
    cgroup_swap_free = Column()  # what it may still swap out, once it is at its limit
    # Only pasted text has these.
    total = Column()
    used = Column()
    anonymous = Column()
    kernel = Column()


class GpuUsage(Readings):
    """A GPU as its driver reports it. The gauge for one process on it has only `used`."""

    used = Column()
    free = Column()
    outside = Column()
    unknown = Column()


class CudaUsage(Readings):
    """One process's use of one CUDA device: its tensors, or else its direct allocations."""

    used = Column()
    least = Column()  # since the reading before, if the process is traced
    most = Column()
    reserved = Column()  # by the framework's allocator; negative if that is unknown
    interval = Column()


class Entries(Readings):
    """A growing container's length. `removed` is 1 once it has been seen to lose an entry."""

    entries = Column()
    removed = Column()
    gone = Column()  # 1 once the container has been freed or replaced


class Census(Readings):
    """The live size at each census, which is a count of all of a heap's blocks.

    `conclusive` is 1 if any steady growth would have been found and named by then.
    """

    live = Column()
    conclusive = Column()
    free = Column()  # in the heaps of malloc and of Python's own allocator


class Malloc(Readings):
    """Resident bytes in the heaps of glibc's malloc, from a sample of their chunk headers."""

    free = Column()
    live = Column()
