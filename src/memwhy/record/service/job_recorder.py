"""The process that records for `memwhy run`."""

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
from memwhy.record.service.refuge import Refuge
from memwhy.record.service.supervisors import Supervisor, Supervisors
from memwhy.store import layout, staging


class _Session:
    def __init__(self) -> None:
        self._supervisors = Supervisors()
        self._given = given = self._supervisors.first_settings()
        if given.workspace:
            given.events_fd = link.EVENTS_FD
            events.enlarge(link.EVENTS_FD)
            os.set_inheritable(link.EVENTS_FD, False)
        self._tree = JobTree(given.started)
        self._tree.ignore(os.getpid())
        self._other_users = OtherUsers(given.tables) if given.tables else None
        self._refuge = Refuge(given.folder)
        with suppress(OSError):
            self._refuge.look()
        given.folder = self._refuge.folder
        self._told_folder = self._refuge.home
        self._recorder = Recorder(
            given, self._tree, cgroup.find(), COLLECTORS, self._supervisors.open_memory
        )

    def _hear(self, supervisor: Supervisor) -> None:
        recorder = self._recorder
        *lines, supervisor.heard = supervisor.heard.split(b"\n")
        for word, *fields in map(bytes.split, lines):
            if word == b"job":
                supervisor.job_pid, supervisor.pid = map(int, fields)
                self._tree.add_job(supervisor.pid, supervisor.job_pid)
            elif word == b"helper":
                recorder.follower.dismiss(int(fields[0]))
            elif word == lifecycle.TOPIC.encode():
                recorder.note_stage(fields[0].decode())
            elif word == b"stopped":
                recorder.note_stopped(float(fields[0]))
            elif word in (b"reaped", b"ended"):
                pid, status, time_s = int(fields[0]), int(fields[1]), float(fields[2])
                reaped = events.Event(events.Kind.REAPED, pid, time_s, status, int(fields[3]), b"")
                recorder.follower.news.append(reaped)
                if word == b"ended":
                    recorder.note_end(status, time_s)
            elif word == b"followed":
                recorder.note_end(int(fields[0]), float(fields[1]))
            elif word == b"finish":
                supervisor.has_finished = True
                self._tree.remove_supervisor(supervisor.pid)

    def _warn(self, text: str) -> None:
        for supervisor in self._supervisors.present:
            if not supervisor.has_finished and not supervisor.is_gone:
                supervisor.interrupt(f"{link.WARNING} {' '.join(text.splitlines())}")
                return

    def _tell_folder(self) -> None:
        if self._told_folder == (folder := self._refuge.folder):
            return
        self._told_folder = folder
        for supervisor in self._supervisors.present:
            supervisor.interrupt(f"{link.MOVED} {os.fsencode(folder).hex()}")
        if self._refuge.is_away:
            self._warn(
                f"the recording's folder was removed. It goes on in {os.path.dirname(folder)}, "
                "and is put back when the job ends."
            )

    def _keep_recording(self) -> None:
        with self._recorder.failures.counted("folder"):
            if self._refuge.look():
                self._recorder.move_to(self._refuge.folder)
            self._tell_folder()
            if self._given.tables:
                workspace.pass_on_marks(self._given.tables, self._refuge.folder)

    def _step(self) -> float:
        sleep_s = self._recorder.step()
        if self._other_users:
            self._other_users.look(self._tree.members.values())
        self._keep_recording()
        # If a supervisor was killed, its job may well be running still, and is recorded to its end.
        for supervisor in [each for each in self._supervisors.present if each.is_gone]:
            if supervisor.has_finished or supervisor.job_pid not in self._tree.members:
                self._tree.remove_supervisor(supervisor.pid)
                self._supervisors.drop(supervisor)
        return sleep_s

    def _record(self) -> None:
        """Returns when no job is left, with the supervisors that ended last still waiting."""
        supervisors, due = self._supervisors, 0.0
        while True:
            for supervisor in supervisors.present:
                self._hear(supervisor)
            if time.monotonic() >= due:
                due = self._step() + time.monotonic()
            if all(each.has_finished for each in supervisors.present):
                return
            if finished := [each for each in supervisors.present if each.has_finished]:
                self._recorder.catch_up()
                for supervisor in finished:
                    supervisor.say(link.OTHERS)
                    supervisors.drop(supervisor)
            if self._given.has_companion and self._recorder.take_news():
                for supervisor in supervisors.present[:1]:
                    supervisor.interrupt(link.NEWS)
            if text := self._recorder.take_warning():
                self._warn(text)
            supervisors.wait(max(0, due - time.monotonic()))

    def _close_doors(self) -> bool:
        """Returns False if another supervisor has come. A later one starts a new recorder."""
        shared, held = self._supervisors.listener and self._given.workspace, None
        with suppress(OSError):
            held = rendezvous.lock(shared) if shared else None
        try:
            self._supervisors.wait(0)
            if not all(each.has_finished for each in self._supervisors.present):
                return False
            self._keep_recording()
            self._recorder.last_look()
            if self._given.workspace:
                workspace.remove(self._given.workspace)
            return True
        finally:
            if held is not None:
                os.close(held)

    def _leave_staging(self, home: str) -> None:
        run, name = os.path.split(self._refuge.folder)
        self._refuge.folder = os.path.join(staging.move_run(run, home), name)

    def _when_closed(self) -> None:
        if self._refuge.is_away:
            return
        # This does not wait for the last names: a container may end a moment after its job.
        if self._given.home:
            self._recorder.resolver.wait()
            self._leave_staging(self._given.home)
            self._recorder.resolver.move_to(self._refuge.folder)
            self._tell_folder()
        for supervisor in self._supervisors.present:
            supervisor.say(link.CLOSED)

    def run(self) -> None:
        workspace.remove_abandoned()
        self._record()
        while not self._close_doors():
            self._record()
        is_written, was_away = self._recorder.finish(self._when_closed), self._refuge.is_away
        with suppress(OSError, MemwhyError):  # it then stays where it is safe
            self._refuge.go_home(is_shared=self._given.job_id is not None)
        try:
            layout.claim(self._refuge.folder, layout.DONE)
        except OSError:
            is_written = False
        if self._given.home:
            if was_away:
                self._leave_staging(self._given.home)
            staging.move_abandoned(self._given.home)
        self._tell_folder()
        present = self._supervisors.present
        for supervisor in present if is_written else ():
            supervisor.say(link.WRITTEN if supervisor is present[-1] else link.OTHERS)


def main() -> None:
    # A scheduler signals every process of the job, and the end is what must be recorded.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    prepare_process()
    _Session().run()
    os._exit(0)
