"""Under Yama only an ancestor may open a process's memory, so the supervisor does it."""

import os
import socket
import subprocess
import sys

from support import wait_for

from memwhy.record.launch.link import Link
from memwhy.record.launch.rendezvous import RecorderAccess
from memwhy.record.service import supervisors

RECORDER = f"""
import os, sys
from {supervisors.__name__} import Supervisors
sys.modules[Supervisors.__module__].OPEN_WAIT_S = 60  # for a busy machine
lines = Supervisors()
lines.present[0].pid = os.getppid()
print(os.readlink(f"/proc/self/fd/{{lines.open_memory(int(sys.argv[1]))}}"))
"""


def linked():
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    access = RecorderAccess("", None)
    access.line = ours.detach()
    return Link(access), theirs


def test_the_recorder_gets_the_memory_of_a_process_of_the_job():
    link, theirs = linked()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        command = [sys.executable, "-c", RECORDER, str(job.pid)]
        recorder = subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, text=True)
        wait_for(lambda: link.listen() or recorder.poll() is not None)
    assert recorder.communicate()[0] == f"/proc/{job.pid}/mem\n"


def test_the_supervisor_opens_nothing_but_its_descendants():
    link, theirs = linked()
    theirs.send(asked := b"open-memory %d\n" % os.getpid())
    link.listen()
    assert socket.recv_fds(theirs, 100, 1)[:2] == (asked, [])
