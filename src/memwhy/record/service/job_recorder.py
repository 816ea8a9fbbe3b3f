"""The process that records for `memwhy run`. Supervisors talk to it in lines, over sockets."""

import json  # unlike msgspec, it passes on file names that are not UTF-8
import os
import selectors
import signal
import socket
import stat
import time
from dataclasses import dataclass

from memwhy.probes import cgroup
from memwhy.probes.tracer import events
from memwhy.record.launch import link, rendezvous, workspace
from memwhy.record.processes.tree import JobTree
from memwhy.record.service.recorder import Recorder, Settings, prepare_process
from memwhy.store import layout

READ_BYTES = 1 << 16


@dataclass(eq=False)
class _Supervisor:
    line: socket.socket
    heard: bytes = b""
    pid: int = 0
    job_pid: int = 0
    has_finished: bool = False
    is_gone: bool = False

    def say(self, message: str) -> None:
        try:
            self.line.send(f"{message}\n".encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except OSError:
            pass


class _Supervisors:
    def __init__(self) -> None:
        self.present: list[_Supervisor] = []
        self.listener: socket.socket | None = None
        self._selector = selectors.PollSelector()
        if stat.S_ISSOCK(os.fstat(0).st_mode):
            self._add(socket.socket(fileno=0))
        else:
            self.listener = socket.socket(fileno=link.LISTENER_FD)
            self.listener.setblocking(False)
            self.listener.set_inheritable(False)
            self._selector.register(self.listener, selectors.EVENT_READ)

    def _add(self, line: socket.socket) -> None:
        self.present.append(supervisor := _Supervisor(line))
        self._selector.register(line, selectors.EVENT_READ, supervisor)

    def wait(self, limit_s: float | None) -> None:
        for key, _ in self._selector.select(limit_s):
            try:
                if key.data is None and self.listener:
                    self._add(self.listener.accept()[0])
                    continue
                data = key.data.line.recv(READ_BYTES)
            except OSError:
                data = b""
            if key.data:
                key.data.heard += data
                key.data.is_gone = not data
                if not data:
                    self._selector.unregister(key.fileobj)

    def first_settings(self) -> Settings:
        while not (said := [each.heard for each in self.present[:1] if b"\n" in each.heard]):
            if self.present and self.present[0].is_gone:
                os._exit(1)
            self.wait(None)
        return Settings(**json.loads(said[0].partition(b"\n")[0]))

    def drop(self, supervisor: _Supervisor) -> None:
        self.present.remove(supervisor)
        if not supervisor.is_gone:
            self._selector.unregister(supervisor.line)
        supervisor.line.close()


def _hear(recorder: Recorder, tree: JobTree, supervisor: _Supervisor) -> None:
    *lines, supervisor.heard = supervisor.heard.split(b"\n")
    for word, *fields in map(bytes.split, lines):
        if word == b"job":
            supervisor.job_pid, supervisor.pid = map(int, fields)
            tree.add_job(supervisor.pid, supervisor.job_pid)
        elif word == b"helper":
            recorder.follower.dismiss(int(fields[0]))
        elif word == b"stopped":
            recorder.note_stopped(float(fields[0]))
        elif word in (b"reaped", b"ended"):
            pid, status, time_s = int(fields[0]), int(fields[1]), float(fields[2])
            reaped = events.Event(events.Kind.REAPED, pid, time_s, status, int(fields[3]), b"")
            recorder.follower.news.append(reaped)
            if word == b"ended":
                recorder.note_end(status, time_s)
        elif word == b"finish":
            supervisor.has_finished = True
            tree.remove_supervisor(supervisor.pid)


def _record(recorder: Recorder, tree: JobTree, supervisors: _Supervisors) -> None:
    """Returns when no job is left, with the supervisors that ended last still waiting."""
    due = 0.0
    while True:
        for supervisor in supervisors.present:
            _hear(recorder, tree, supervisor)
        # If a supervisor was killed, its job may well be running still, and is recorded to its end.
        if time.monotonic() >= due:
            due = recorder.step() + time.monotonic()
            for supervisor in [each for each in supervisors.present if each.is_gone]:
                if supervisor.has_finished or supervisor.job_pid not in tree.members:
                    tree.remove_supervisor(supervisor.pid)
                    supervisors.drop(supervisor)
        busy = [each for each in supervisors.present if not each.has_finished]
        if not busy:
            return
        if finished := [each for each in supervisors.present if each.has_finished]:
            recorder.catch_up()
            for supervisor in finished:
                supervisor.say(link.OTHERS)
                supervisors.drop(supervisor)
        if (listening := [w for w in busy if not w.is_gone]) and (text := recorder.take_warning()):
            listening[0].say(f"{link.WARNING} {text}")
            _wake(listening[0].pid)
        supervisors.wait(max(0, due - time.monotonic()))


def _wake(supervisor_pid: int) -> None:
    try:
        if supervisor_pid:
            os.kill(supervisor_pid, signal.SIGCHLD)
    except OSError:
        pass


def _close_doors(recorder: Recorder, supervisors: _Supervisors, given: Settings) -> bool:
    """Returns False if another supervisor has come. One that comes later starts a new recorder."""
    try:
        held = (
            rendezvous.lock(given.workspace) if supervisors.listener and given.workspace else None
        )
    except OSError:
        held = None
    try:
        supervisors.wait(0)
        if not all(each.has_finished for each in supervisors.present):
            return False
        recorder.last_look()
        if given.workspace:
            workspace.remove(given.workspace)
        return True
    finally:
        if held is not None:
            os.close(held)


def main() -> None:
    # A scheduler signals every process of the job, and the end is what must be recorded.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    prepare_process()
    supervisors = _Supervisors()
    given = supervisors.first_settings()
    if given.workspace:
        given.events_fd = link.EVENTS_FD
        events.enlarge(link.EVENTS_FD)
        os.set_inheritable(link.EVENTS_FD, False)
    tree = JobTree(given.started)
    tree.ignore(os.getpid())
    recorder = Recorder(given, tree, cgroup.find())
    workspace.remove_abandoned()
    _record(recorder, tree, supervisors)
    while not _close_doors(recorder, supervisors, given):
        _record(recorder, tree, supervisors)
    is_written = recorder.finish()
    try:
        if given.job_id is not None:
            layout.claim(given.folder, layout.DONE)
    except OSError:
        is_written = False
    for supervisor in supervisors.present if is_written else ():
        supervisor.say(link.WRITTEN if supervisor is supervisors.present[-1] else link.OTHERS)
    os._exit(0)
