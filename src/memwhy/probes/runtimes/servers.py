"""Reads the memory size that a cache or a database is configured with, from its command line or
its configuration file.

Only the number is recorded. These files hold passwords too.
"""

import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from memwhy.probes.runtimes.probe import Probe, Target
from memwhy.units import GIB, KIB, MIB

MAX_FILE_BYTES, MAX_INCLUDED_FILES = 1 << 20, 32
POSTGRES_BLOCK_BYTES = 8 * KIB
_SIZE = r"""["']?(\d{1,18}(?:\.\d+)?) ?([kmgt]?b?)["']?(?!\S)"""
_PATH = r"""["']?([^\s"'#]+)"""
_NOTHING = "(?!)"


def _power(unit: str) -> int:
    return "kmgt".find(unit[:1]) + 1 if unit else 0


def _binary(unit: str) -> int:
    return int(KIB ** _power(unit))


@dataclass(frozen=True, kw_only=True)
class _Server:
    """How one server is configured. The strings are regular expressions, except `setting`,
    `usual_files` and `pages`. The last size found wins."""

    program: str
    setting: str
    option: str  # what comes before the size on the command line
    unit_bytes: Callable[[str], int]
    files: tuple[str, ...] = ()  # patterns over the command line, each for a file's path
    usual_files: tuple[str, ...] = ()  # in its working directory, read after `files`
    directive: str = _NOTHING  # what comes before the size on a line of a file
    include: str = _NOTHING
    title: str = _NOTHING  # the start of a command line that the server has overwritten
    default_bytes: int = 0
    pages: str = "anonymous"  # the kind of memory that the size bounds: anonymous or shared


_SERVERS = (
    # redis.conf, "Note on units": `1m` is decimal, and `1mb` binary.
    _Server(
        program="(redis|valkey|keydb)-server",
        setting="maxmemory",
        option=" --maxmemory ",
        unit_bytes=lambda unit: _binary(unit) if unit.endswith("b") else 1000 ** _power(unit),
        files=(r"^\S+ ([^-\s]\S*)",),
        directive=r"maxmemory\s+",
        include=r"include\s+",
        title=r"\S+ (unixsocket:|\S+:\d+(?!\S))",
    ),
    # memcached -h
    _Server(
        program="memcached",
        setting="--memory-limit",
        option=" (?:-m ?|--memory-limit[= ])",
        unit_bytes=lambda unit: MIB,
        default_bytes=64 * MIB,
    ),
    # PostgreSQL's manual, "Setting Parameters". The server works in its data directory.
    _Server(
        program="postgres|postmaster",
        setting="shared_buffers",
        option=" (?:-B ?|(?:-c ?|--)shared[-_]buffers=)",
        unit_bytes=lambda unit: _binary(unit) if unit else POSTGRES_BLOCK_BYTES,
        files=(r"config[-_]file=(\S+)",),
        usual_files=("postgresql.conf", "postgresql.auto.conf"),
        directive=r"shared_buffers\s*=?\s*",
        include=r"include(?:_if_exists|_dir)?\b\s*=?\s*",
        pages="shared",
    ),
    # MongoDB's manual, "Configuration File Options"
    _Server(
        program="mongod",
        setting="cacheSizeGB",
        option=" --wiredTigerCacheSizeGB[= ]",
        unit_bytes=lambda unit: GIB,
        files=(r" (?:-f ?|--config[= ])(\S+)",),
        directive=r"(?:\w+\.)*cacheSizeGB\s*:\s*",
    ),
    # MySQL's manual, "Using Option Files"
    _Server(
        program="mysqld|mariadbd",
        setting="innodb_buffer_pool_size",
        option=" --innodb[-_]buffer[-_]pool[-_]size[= ]",
        unit_bytes=_binary,
        files=(r" --defaults-file=(\S+)", r" --defaults-extra-file=(\S+)"),
        directive=r"innodb[-_]buffer[-_]pool[-_]size\s*=\s*",
        include=r"!include(?:dir)?\s+",
    ),
)


def _lines(server: _Server, root: str, path: str, opened: set[str]) -> Iterator[str]:
    """Yield a file's lines without comments, with those of the files that it includes in place."""
    file = Path(root + path)
    try:
        if path in opened or len(opened) > MAX_INCLUDED_FILES or not file.is_file():
            return
        opened.add(path)
        with file.open(encoding="utf-8-sig", errors="replace") as stream:
            text = stream.read(MAX_FILE_BYTES)
    except (OSError, ValueError):
        return
    for line in (each.partition("#")[0].strip() for each in text.splitlines()):
        yield line
        if included := re.match(server.include + _PATH, line, re.IGNORECASE):
            place = root + os.path.join(os.path.dirname(path), included[1])
            pattern = os.path.join(place, "*.c*nf") if os.path.isdir(place) else place
            for each in sorted(glob.glob(pattern)):
                yield from _lines(server, root, each.removeprefix(root), opened)


def _folders(target: Target) -> list[str]:
    """Return the folders that a relative path may start from: a server often changes directory."""
    try:
        return [os.readlink(f"{target.folder}/cwd"), target.environment.get("PWD", "/")]
    except OSError:
        return ["/"]


def _declared_bytes(server: _Server, target: Target) -> int:
    """Return the server's configured size: from its command, else its files, else the default."""
    command, root = " ".join(target.first_command), f"{target.folder}/root"
    folders, opened = _folders(target), set[str]()
    named = [path for pattern in server.files for path in re.findall(pattern, command)]
    paths = [os.path.join(folder, path) for path in named for folder in reversed(folders)]
    paths += [os.path.join(folders[0], path) for path in server.usual_files]
    settings = [
        re.match(server.directive + _SIZE, line, re.IGNORECASE)
        for path in paths
        for line in _lines(server, root, path, opened)
    ]
    # An option's letter is case-sensitive, and a size's unit is not.
    settings += re.finditer(f"{server.option}(?i:{_SIZE})", command)
    sizes = (float(each[1]) * server.unit_bytes(each[2].lower()) for each in settings if each)
    return int([server.default_bytes, *sizes][-1])


class ServerBound(Probe):
    """Records a known server's configured size once, as the fact `declared-bound`.

    If its arguments are lost, the fact `unread-bound` names the setting instead.
    """

    @classmethod
    def find(cls, target: Target) -> Self | None:
        # A title that a server has set is one argument, with the program as its first word.
        first = "".join(target.first_command[:1])
        names = (os.path.basename(first), os.path.basename(first.partition(" ")[0]))
        known = (each for each in _SERVERS for name in names if re.fullmatch(each.program, name))
        server = next(known, None)
        if server is None:
            return None
        probe = cls()
        if re.match(server.title, " ".join(target.first_command)):
            probe.facts["unread-bound"] = server.setting
        elif size_bytes := _declared_bytes(server, target):
            probe.facts["declared-bound"] = f"{server.setting} {server.pages} {size_bytes}"
        return probe

    def read(self, target: Target) -> None:
        """Do nothing: a change at run time, such as by Redis's `CONFIG SET`, is not seen."""
