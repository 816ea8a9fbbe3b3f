"""Fuzz one of memwhy's readers. Usage: fuzz.py recording|table|jvm|go|pasted|core [FLAG...]

The flags are libFuzzer's. Any outcome but a result or a MemwhyError is a fault.
`make fuzz` runs them all, with caps.
"""

import contextlib
import copy
import functools
import random
import struct
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import msgspec

# An editable install's own finder would load memwhy past the instrumentation.
sys.meta_path[:] = [each for each in sys.meta_path if "ScikitBuild" not in type(each).__name__]

with atheris.instrument_imports(include=["memwhy"]):
    from memwhy.comparison.side import Side
    from memwhy.comparison.threads import relate
    from memwhy.errors import MemwhyError
    from memwhy.holders.cores import contents_of_core
    from memwhy.model.pasted import Hints
    from memwhy.pasted import read_pasted
    from memwhy.probes.runtimes.go import collector as go
    from memwhy.probes.runtimes.jvm import counters as jvm
    from memwhy.probes.tracer import table
    from memwhy.render.description import describe
    from memwhy.render.json import render_json
    from memwhy.render.terminal import plain_text
    from memwhy.store.blocks import BlockReader, BlockWriter
    from memwhy.store.reader import read_recording

TESTS = Path(__file__).parents[1]
SCRATCH = Path(tempfile.mkdtemp(prefix="fuzz-"))
ODD = [0, 1, -1, 2**31, 2**63 - 1, -(2**63), 1e308, float("nan"), "", "x", None, [], {}]
HINTS = [
    *[Hints()] * 5,
    Hints(columns=("rss",), unit_bytes=1 << 20, meaning="available"),
    Hints(meaning="gpu", dates="day-first", decimal="comma"),
]
RECORDINGS = [
    {
        path.name: msgspec.msgpack.decode(msgspec.msgpack.encode([*BlockReader(str(path))]))
        for path in sorted(folder.iterdir())
    }
    for folder in sorted(TESTS.glob("recordings/*/*/*"))
]


def _change(value, chance):
    while isinstance(value, list | dict) and value:
        key = chance.choice([*value] if isinstance(value, dict) else range(len(value)))
        if not (isinstance(value[key], list | dict) and value[key]) or chance.random() < 0.05:
            if chance.random() < 0.2:
                del value[key]
            else:
                value[key] = copy.copy(chance.choice(ODD))
            return
        value = value[key]


def recording(data):
    """Checksums would turn away changed bytes, so this changes the records inside."""
    chance = random.Random(data)
    files = copy.deepcopy(chance.choice(RECORDINGS))
    for _ in range(chance.randrange(1, 30)):
        _change(files, chance)
    (folder := SCRATCH / "run-1" / "node.0").mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        path.unlink()
    for name, records in files.items():
        with contextlib.closing(BlockWriter(str(folder / name))) as writer:
            writer.write(records if isinstance(records, list) else [])
    render_json(Side(read_recording([str(SCRATCH)])).report)


def tracers_table(data):
    with (SCRATCH / "table").open("wb") as file:
        file.write(struct.pack("<Q", table.MAGIC) + data[:120])
        for offset in (table._SITES, table._STACKS, table._FRAMES, table._STRINGS, table._SPANS):
            file.seek(offset)
            file.write(data[120:])
    with contextlib.closing(table.TracerTable(str(SCRATCH / "table"))) as found:
        if header := found.header():
            found.spans(header)
            for site in found.sites(found.raw_sites(header), header, with_idle=True):
                found.string(site.type_name)
                for numbers in found.stack(site) or ():
                    [*map(found.frame, numbers)]


def pasted(data):
    """Every reader is offered the text. `make fuzz` starts from a sample of each one's."""
    side = Side(relate(read_pasted({"text": data}, HINTS[len(data) % len(HINTS)])))
    render_json(side.report)
    plain_text(describe(side.report, side.recording).sections())


@functools.cache
def _whole_core():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdin.write(b"\n")
        job.stdin.flush()
        job.stdout.readline()
        subprocess.run(["gcore", "-o", SCRATCH / "whole", str(job.pid)], check=True)
    return (SCRATCH / f"whole.{job.pid}").read_bytes()


def core(data):
    """Each 8 bytes of the input change 4 of a real core's: in its headers, notes or memory."""
    damaged = bytearray(_whole_core())
    starts = 0, damaged.find(b"CORE\0"), damaged.find(b"ELIF"), 4096
    for area, offset, value in struct.iter_unpack("<HH4s", data[: len(data) // 8 * 8]):
        at = (starts[area % 4] & ~3) + 4 * (offset if area % 4 == 3 else offset % 512)
        damaged[at : at + 4] = value
    (SCRATCH / "core").write_bytes(damaged)
    render_json(contents_of_core(str(SCRATCH / "core")))


TARGETS = {
    "recording": recording,
    "table": tracers_table,
    "jvm": lambda data: jvm.parse(jvm.MAGIC + data),
    "go": go.locate,
    "pasted": pasted,
    "core": core,
}

if __name__ == "__main__":
    target = TARGETS[sys.argv.pop(1)]

    def attempt(data):
        with contextlib.suppress(MemwhyError):
            target(data)

    warnings.simplefilter("error", RuntimeWarning)  # numpy's, which users would see
    atheris.Setup(sys.argv, attempt)
    atheris.Fuzz()
