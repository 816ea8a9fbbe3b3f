"""Recognises processes whose growth ends with them: recycled workers, and steps of a longer job."""

from memwhy.diagnose.accounting.job import Job, died
from memwhy.diagnose.accounting.service_life import LONGEST_SHUTDOWN_S
from memwhy.model.recording import Process

# A process that ends this share of the job's length before the job has given its memory back.
EARLY_END_SHARE = 0.1
# From this share on, a life is a major part of the job, or comparable to another life.
MAJOR_LIFE_SHARE = 0.5
# A worker is within what recycling allows until it is this much larger than any before it.
RECYCLED_SIZE_FACTOR = 1.3
# A worker's successor may start this share of a life before it ends.
HANDOVER_SHARE = 0.25


def _life_s(process: Process) -> float:
    return process.end_s - process.start_s


def _ended_early(job: Job, process: Process) -> bool:
    """Whether the job went on after the process had ended in good order."""
    host = job.host_of(process)
    margin_s = EARLY_END_SHARE * host.end_s
    if process.status == 0 and not job.ends_by_itself:  # only a service's shutdown may be its cause
        margin_s = 0 if host.is_live else min(margin_s, LONGEST_SHUTDOWN_S)
    return process.has_ended and host.end_s - process.end_s > margin_s and not died(process)


def is_recycled(job: Job, process: Process) -> bool:
    """Whether the process was replaced, or is no larger than a predecessor was when replaced."""
    peers = [peer for peer in job.groups[process.host, process.group] if peer is not process]
    slack_s = HANDOVER_SHARE * _life_s(process)
    if _ended_early(job, process) and any(
        peer.start_s >= process.end_s - slack_s for peer in peers
    ):
        return True
    return any(
        peer.has_ended
        and not died(peer)
        and peer.end_s <= process.start_s + slack_s
        and _life_s(peer) >= MAJOR_LIFE_SHARE * _life_s(process)
        and process.peak_rss_bytes <= peer.peak_rss_bytes * RECYCLED_SIZE_FACTOR
        for peer in peers
    )


def has_finished(job: Job, process: Process) -> bool:
    """Whether the process was one step of a longer job, and ended in good order."""
    is_minor = _life_s(process) < MAJOR_LIFE_SHARE * job.host_of(process).end_s
    return is_minor and _ended_early(job, process)


def is_bounded_by_its_life(job: Job, process: Process) -> bool:
    return has_finished(job, process) or is_recycled(job, process)
