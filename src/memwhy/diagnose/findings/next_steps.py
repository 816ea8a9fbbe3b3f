"""Phrases that tell the user how to get more evidence: a longer run, or a run with stacks."""

from memwhy.diagnose.accounting.job import ENOUGH_S, Job
from memwhy.model.naming import shell_line
from memwhy.model.recording import Process
from memwhy.runtimes.interface import COMMAND

# The `kind` of a finding that shows growth but cannot say whether it is a leak. A job with such a
# finding is never `healthy`.
UNSETTLED = "grew"
# A run that is meant to settle a doubt should be this many times as long as this one.
LONGER_FACTOR = 3


def longer_run(job: Job, least_s: float = 0) -> str:
    """Return a phrase that asks for a longer run, of at least `least_s` seconds.

    A job that ends by itself cannot be recorded for longer, so the phrase then asks for more work.
    """
    if job.ends_by_itself:
        return "give it more work to do"
    length_s = max(least_s, LONGER_FACTOR * max(job.recording.duration_s, ENOUGH_S))
    return f"record for {job.length(length_s)} or more"


def with_command(job: Job, advice: str) -> str:
    """Replace the placeholder in a runtime's advice with the job's own command.

    A runtime's module sees only its process, and not the command that started the job.
    """
    command = shell_line(job.recording.command)
    return advice.replace(f"-- {COMMAND}`", f"-- {command or COMMAND}`")


def way_to_stacks(job: Job, process: Process) -> str:
    """Return a phrase that says how to get allocation stacks for this process."""
    if process.traced:
        return longer_run(job)  # it was traced, but its sites were sampled too seldom
    if job.recording.mode == "run":
        return "see the blind spots" if job.recording.trace else "record without --no-trace"
    # The command to suggest is that of the topmost recorded ancestor. `chain` guards against a
    # loop.
    chain = {process.id: process}
    while (parent := job.recording.processes.get(process.parent or "")) and parent.id not in chain:
        process = chain[parent.id] = parent
    # A server that has set a title of its own shows that as its one argument, and it cannot be run.
    is_title = len(process.command) == 1 and " " in process.command[0]
    command = shell_line(() if is_title else process.command)
    return f"start it with `memwhy run -- {command or 'COMMAND'}`"
