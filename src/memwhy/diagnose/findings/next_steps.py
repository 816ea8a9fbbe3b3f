"""What to do when the evidence falls short."""

from memwhy.diagnose.accounting.job import ENOUGH_S, Job
from memwhy.model.naming import shell_line
from memwhy.model.recording import Process
from memwhy.runtimes.interface import COMMAND

# The kind of a finding whose cause is open. While one is a note, the job is not healthy.
UNSETTLED = "grew"
# A run that is to settle a doubt should be this many times as long.
LONGER_FACTOR = 3


def longer_run(job: Job, least_s: float = 0) -> str:
    """A job that ends by itself cannot be recorded for longer."""
    if job.ends_by_itself:
        return "give it more work to do"
    length_s = max(least_s, LONGER_FACTOR * max(job.recording.duration_s, ENOUGH_S))
    return f"record for {job.length(length_s)} or more"


def with_command(job: Job, advice: str) -> str:
    """Runtimes know their processes, and not the command that started the job."""
    command = shell_line(job.recording.command)
    return advice.replace(f"-- {COMMAND}`", f"-- {command or COMMAND}`")


def way_to_stacks(job: Job, process: Process) -> str:
    if process.traced:
        return longer_run(job)  # its sites were read too seldom
    if job.recording.mode == "run":
        return "see the blind spots" if job.recording.trace else "record without --no-trace"
    chain = {process.id: process}
    while (parent := job.recording.processes.get(process.parent or "")) and parent.id not in chain:
        process = chain[parent.id] = parent
    return f"start it with `memwhy run -- {shell_line(process.command) or 'COMMAND'}`"
