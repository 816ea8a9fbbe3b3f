"""Thread leaks in any runtime: the threads' common name, and the limit on their number."""

from collections.abc import Iterator, Mapping

from memwhy.model.recording import Host, Limit, Process
from memwhy.runtimes.interface import AFTER_REFUSAL_S, Runtime, RuntimeLimit
from memwhy.runtimes.settings import whole_number

SOURCE = "threads"


def thread_name(process: Process) -> str | None:
    """Return the name of most of the process's newest threads, with * for a number."""
    return process.facts.get("thread-name")


def was_refused_a_thread(process: Process) -> bool:
    """True if creating a thread failed shortly before the process ended."""
    refusal = process.refusal
    return bool(
        refusal and not refusal.size_bytes and process.end_s - refusal.time_s <= AFTER_REFUSAL_S
    )


class Threads(Runtime):
    def bounds(self, host: Host) -> Iterator[RuntimeLimit]:
        for process in host.processes:
            count, _, setting = process.facts.get("thread-limit", "").partition(" ")
            if most_threads := whole_number(count):
                name = thread_name(process)
                yield RuntimeLimit(
                    limit=Limit(SOURCE, most_threads, "threads", process.id),
                    title="the number of threads",
                    setting=setting,
                    counted=process.memory.threads,
                    held=process.memory.threads,
                    death="could not start another native thread",
                    cure=f"End each {f'`{name}` ' if name else ''}thread when its work is done, or "
                    f"use a pool of fixed size. Raise {setting} only if all of them are needed.",
                )

    def fatal_bound(
        self, process: Process, bounds: Mapping[str, RuntimeLimit]
    ) -> RuntimeLimit | None:
        """Blame the thread limit for a failure that follows a refused thread. A thread also needs
        address space and mappings, so the diagnosis checks those limits first."""
        bound = bounds.get(SOURCE)
        if not (bound and process.status and was_refused_a_thread(process)):
            return None
        # Other processes may use up a user's or a cgroup's limit, but hardly the kernel's.
        is_far = bound.setting.startswith("kernel.") and 2 * bound.held.peak < bound.limit.value
        return None if is_far else bound
