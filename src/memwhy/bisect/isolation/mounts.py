"""A private mount namespace, in which a copy is seen at its original's path.

A script that has the original's path written in it thus gets the copy, however it spells the path.
"""

import ctypes
import os
import subprocess
from collections.abc import Sequence
from functools import cache, partial

TURN_OFF = "MEMWHY_NO_MOUNTS"
CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_SLAVE = 0x1000, 0x4000, 0x80000
MS_RDONLY, MS_REMOUNT = 1, 32

# A bind mount's source, its target, and whether it is writable.
Mount = tuple[str, str, bool]


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, flags: int) -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(flags), None)


def _unshare() -> None:
    """Enter a new mount namespace, within a new user namespace if privilege is lacking."""
    uid, gid = os.geteuid(), os.getegid()
    try:
        _call("unshare", CLONE_NEWNS)
    except PermissionError:
        _call("unshare", CLONE_NEWNS | CLONE_NEWUSER)
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    # Our mounts stay inside the namespace, while an automounter's still arrive from outside.
    _mount("none", "/", MS_REC | MS_SLAVE)


def enter(mounts: Sequence[Mount]) -> None:
    """Move the calling process to a namespace with these mounts. Call this in a forked child."""
    if not mounts:
        return
    _unshare()
    # All sources are opened first, since one mount may hide the source of another.
    sources = [(os.open(each[0], os.O_PATH), each[1], each[2]) for each in mounts]
    for source, target, is_writable in sorted(sources, key=lambda each: len(each[1])):
        if not os.path.exists(target):
            os.makedirs(target)
        _mount(f"/proc/self/fd/{source}", target, MS_BIND | MS_REC)
        if not is_writable:
            # In a user namespace, a remount must repeat the flags that the mount came with.
            locked = os.statvfs(target).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
            _mount("none", target, MS_REMOUNT | MS_BIND | MS_RDONLY | locked)
        os.close(source)
    os.chdir(os.getcwd())  # or relative paths would still start in what has been covered


@cache
def are_allowed(folder: str) -> bool:
    """Whether a child can mount `folder`.

    Containers and some distributions forbid that, each at a different step, so the only test is to
    try.
    """
    if os.environ.get(TURN_OFF):
        return False
    try:
        subprocess.run(["/bin/sh", "-c", ""], preexec_fn=partial(enter, [(folder, folder, False)]))  # noqa: PLW1510
    except subprocess.SubprocessError:
        return False
    return True
