"""What to do when the evidence falls short."""

from memwhy.diagnose.accounting.job import Job
from memwhy.model.naming import shell_line
from memwhy.model.recording import Process

# The kind of a finding whose cause is open. While one is a note, the job is not healthy.
UNSETTLED = "grew"


def longer_run(job: Job) -> str:
    return f"record for {job.length(max(3 * job.recording.duration_s, 30))} or more"


def way_to_stacks(job: Job, process: Process) -> str:
    if process.traced:
        return longer_run(job)  # its sites were read too seldom
    if job.recording.mode == "run":
        return "see the blind spots" if job.recording.trace else "record without --no-trace"
    chain = {process.id: process}
    while (parent := job.recording.processes.get(process.parent or "")) and parent.id not in chain:
        process = chain[parent.id] = parent
    return f"start it with `memwhy run -- {shell_line(process.command) or 'COMMAND'}`"
