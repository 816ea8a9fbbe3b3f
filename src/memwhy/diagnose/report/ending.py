"""How the job ended."""

from collections.abc import Sequence

from memwhy.model.ending import Ending, How
from memwhy.model.recording import Recording
from memwhy.model.report import Finding


def ending_of(recording: Recording, findings: Sequence[Finding]) -> Ending:
    status = recording.status
    if status is None:
        is_running = any(host.is_live for host in recording.hosts)
        return Ending(how="running" if is_running else "unknown")
    signal = status & 0x7F or None
    code = None if signal else status >> 8
    if any(host.stopped_s is not None for host in recording.hosts):
        return Ending(how="stopped", exit_code=code, signal=signal)
    if not status:
        return Ending(how="success", exit_code=code)
    ran_out = any(finding.kind == "out-of-memory" for finding in findings)
    how: How = "out-of-memory" if ran_out else "failed"
    words = f"was ended by signal {signal}" if signal else f"exited with status {code}"
    return Ending(how=how, exit_code=code, signal=signal, summary=f"The job {words}.")
