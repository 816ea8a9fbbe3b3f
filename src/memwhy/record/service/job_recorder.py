"""The main function of the recorder process that `memwhy run` starts.

It runs a `Recorder`, and between polls exchanges messages with the supervisors, which are the
parents of the jobs. One recorder serves all the ranks of a job on its host, and exits when the last
supervisor has finished.
"""

import os
import signal
import time
from contextlib import suppress

from memwhy import lifecycle
from memwhy.errors import MemwhyError
from memwhy.probes import cgroup
from memwhy.probes.tracer import events
from memwhy.record.collectors.registry import COLLECTORS
from memwhy.record.launch import link, rendezvous, workspace
from memwhy.record.processes.other_users import OtherUsers
from memwhy.record.processes.tree import JobTree
from memwhy.record.service.recorder import Recorder, prepare_process
from memwhy.record.service.rescue import RecordingRescue
from memwhy.record.service.supervisors import Supervisor, Supervisors
from memwhy.store import layout, staging


class _Session:
    """The life of one recorder process."""

    def __init__(self) -> None:
        self._supervisors = Supervisors()
        self._settings = settings = self._supervisors.first_settings()
        if settings.workspace:
            settings.events_fd = link.EVENTS_FD
            events.enlarge(link.EVENTS_FD)
            os.set_inheritable(link.EVENTS_FD, False)
        self._tree = JobTree(settings.started)
        self._tree.ignore(os.getpid())
        self._other_users = OtherUsers(settings.tables) if settings.tables else None
        self._rescue = RecordingRescue(settings.folder)
        with suppress(OSError):
            self._rescue.check()
        settings.folder = self._rescue.folder
        self._announced_folder = self._rescue.home
        self._recorder = Recorder(
            settings, self._tree, cgroup.find(), COLLECTORS, self._supervisors.open_memory
        )

    def _handle_messages(self, supervisor: Supervisor) -> None:
        """Act on each complete line that a supervisor has sent."""
        recorder = self._recorder
        *lines, supervisor.unread = supervisor.unread.split(b"\n")
        for word, *fields in map(bytes.split, lines):
            if word == b"job":
                supervisor.job_pid, supervisor.pid = map(int, fields)
                self._tree.add_job(supervisor.pid, supervisor.job_pid)
            elif word == b"helper":
                recorder.poller.dismiss(int(fields[0]))
            elif word == lifecycle.TOPIC.encode():
                recorder.note_stage(fields[0].decode())
            elif word == b"stopped":
                recorder.ending.note_stopped(float(fields[0]))
            elif word in (b"reaped", b"ended"):
                pid, status, time_s = int(fields[0]), int(fields[1]), float(fields[2])
                reaped = events.TracerEvent(
                    events.EventKind.REAPED, pid, time_s, status, int(fields[3]), b""
                )
                recorder.poller.supervisor_events.append(reaped)
                if word == b"ended":
                    recorder.ending.note_end(status, time_s)
            elif word == b"followed":
                recorder.ending.note_end(int(fields[0]), float(fields[1]))
            elif word == b"finish":
                supervisor.has_finished = True
                self._tree.remove_supervisor(supervisor.pid)

    def _warn(self, text: str) -> None:
        """Have one supervisor whose job still runs print a warning."""
        for supervisor in self._supervisors.present:
            if not supervisor.has_finished and not supervisor.is_gone:
                supervisor.interrupt(f"{link.WARNING} {' '.join(text.splitlines())}")
                return

    def _announce_folder(self) -> None:
        """Tell the supervisors if the recording has moved since they last heard."""
        if self._announced_folder == (folder := self._rescue.folder):
            return
        self._announced_folder = folder
        for supervisor in self._supervisors.present:
            supervisor.interrupt(f"{link.MOVED} {os.fsencode(folder).hex()}")
        if self._rescue.is_displaced:
            self._warn(
                f"the recording's folder was removed. It goes on in {os.path.dirname(folder)}, "
                "and is put back when the job ends."
            )

    def _protect_recording(self) -> None:
        """Move the recording if the job has removed its folder, and collect stray marks."""
        with self._recorder.failures.counted("folder"):
            if self._rescue.check():
                self._recorder.move_to(self._rescue.folder)
            self._announce_folder()
            if self._settings.tables:
                workspace.pass_on_marks(self._settings.tables, self._rescue.folder)

    def _step(self) -> float:
        """Poll once, and return how many seconds to sleep."""
        sleep_s = self._recorder.step()
        if self._other_users:
            self._other_users.grant_access(self._tree.members.values())
        self._protect_recording()
        # If a supervisor was killed, its job may well be running still, and is recorded to its end.
        for supervisor in [each for each in self._supervisors.present if each.is_gone]:
            if supervisor.has_finished or supervisor.job_pid not in self._tree.members:
                self._tree.remove_supervisor(supervisor.pid)
                self._supervisors.drop(supervisor)
        return sleep_s

    def _record(self) -> None:
        """Record until every supervisor has finished. The last ones still await an answer."""
        supervisors, due_s = self._supervisors, 0.0
        while True:
            for supervisor in supervisors.present:
                self._handle_messages(supervisor)
            if time.monotonic() >= due_s:
                due_s = self._step() + time.monotonic()
            if all(each.has_finished for each in supervisors.present):
                return
            if finished := [each for each in supervisors.present if each.has_finished]:
                self._recorder.catch_up()
                for supervisor in finished:
                    supervisor.send(link.OTHERS)
                    supervisors.drop(supervisor)
            if self._settings.has_companion and self._recorder.take_verdict_request():
                for supervisor in supervisors.present[:1]:
                    supervisor.interrupt(link.VERDICT_WANTED)
            if text := self._recorder.take_warning():
                self._warn(text)
            supervisors.wait(max(0, due_s - time.monotonic()))

    def _stop_accepting(self) -> bool:
        """Take the last poll and remove the workspace, under the lock that joining supervisors
        take.

        Return False if another supervisor has joined meanwhile. One that comes later starts a new
        recorder.
        """
        shared_workspace, lock_fd = self._supervisors.listener and self._settings.workspace, None
        with suppress(OSError):
            lock_fd = rendezvous.lock(shared_workspace) if shared_workspace else None
        try:
            self._supervisors.wait(0)
            if not all(each.has_finished for each in self._supervisors.present):
                return False
            self._protect_recording()
            self._recorder.ending.last_poll()
            if self._settings.workspace:
                workspace.remove(self._settings.workspace)
            return True
        finally:
            if lock_fd is not None:
                os.close(lock_fd)

    def _leave_staging(self, home: str) -> None:
        """Move the run from the staging folder to `home`."""
        run, name = os.path.split(self._rescue.folder)
        self._rescue.folder = os.path.join(staging.move_run(run, home), name)

    def _on_closed(self) -> None:
        """Tell the supervisors that the recording can be read, though native symbols may follow."""
        if self._rescue.is_displaced:
            return
        # The last batch of symbols is not awaited: a container may end a moment after its job.
        if self._settings.home:
            self._recorder.resolver.wait()
            self._leave_staging(self._settings.home)
            self._recorder.resolver.move_to(self._rescue.folder)
            self._announce_folder()
        for supervisor in self._supervisors.present:
            supervisor.send(link.CLOSED)

    def run(self) -> None:
        """Record, finish the recording, and give each supervisor its answer."""
        workspace.remove_abandoned()
        self._record()
        while not self._stop_accepting():
            self._record()
        is_written, was_away = (
            self._recorder.ending.finish(self._on_closed),
            self._rescue.is_displaced,
        )
        # On failure the recording stays in its temporary folder.
        with suppress(OSError, MemwhyError):
            self._rescue.move_back(is_shared=self._settings.job_id is not None)
        try:
            layout.claim(self._rescue.folder, layout.DONE)
        except OSError:
            is_written = False
        if self._settings.home:
            if was_away:
                self._leave_staging(self._settings.home)
            staging.move_abandoned(self._settings.home)
        self._announce_folder()
        present = self._supervisors.present
        for supervisor in present if is_written else ():
            supervisor.send(link.WRITTEN if supervisor is present[-1] else link.OTHERS)


def main() -> None:
    # A scheduler signals every process of the job, and the recorder must survive that to record the
    # job's end.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    prepare_process()
    _Session().run()
    os._exit(0)
