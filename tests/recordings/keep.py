"""Keep a recording as a test of compatibility, with neutral paths and what its report must say.

Usage: keep.py RECORDING NAME KIND [MEMORY]

Run it with the Python of the release that made the recording, as it writes each record again.
"""

import json
import re
import sys
from pathlib import Path

import msgspec

import memwhy
from memwhy.render.json import render_json
from memwhy.store import records
from memwhy.store.blocks import BlockReader, BlockWriter
from memwhy.store.runs import files_of, find_run

PLACES = {
    r"/[^ :]*?/(?=bin/|lib/)(?<!/usr/)": "/opt/env/",
    r"(?<![\w/])/(tmp|root|work|home)/[^ :]*/": "/job/",
    r"^/(tmp|root|work|home)(/[^/]*)?$": "/job",
}
HOLDER_FIELDS = ("state", "path", "container_type", "entries", "capacity", "object_type")


def neutral(value):
    if isinstance(value, str):
        for pattern, place in PLACES.items():
            value = re.sub(pattern, place, value)
        return value
    if isinstance(value, dict):
        return {key: neutral(each) for key, each in value.items()}
    return list(map(neutral, value)) if isinstance(value, list) else value


def copy_neutral(source, folder):
    """Returns the number of records. Libraries' source lines are not ours to keep."""
    count = 0
    for number, recorder in enumerate(find_run(source).recorders):
        (copy := folder / "run-1" / f"node.{number}").mkdir(parents=True)
        for path in (path for paths in files_of(recorder) for path in paths):
            found = list(BlockReader(str(path)))
            for record in found:
                if isinstance(record, records.StartRecord):
                    record.host, record.system = "node", {}
                if isinstance(record, records.FrameRecord) and record.origin != "user":
                    record.source = None
                if isinstance(record, records.EnvironmentRecord):
                    record.pip = {k: v for k, v in record.pip.items() if k in ("numpy", "mpi4py")}
            plain = msgspec.msgpack.decode(msgspec.msgpack.encode(found))
            BlockWriter(str(copy / path.name)).write(neutral(plain))
            count += len(found)
    return count


def keep(source, name, kind, memory=None):
    folder = Path(__file__).with_name(name)
    count = copy_neutral(source, folder)
    report = json.loads(render_json(memwhy.open(folder)))
    finding = next(
        f for f in report["findings"] if f["kind"] == kind and memory in (None, f["memory"])
    )
    expected = {
        "records": count,
        "labels": [process["label"] for process in report["processes"]],
        "finding": {field: finding[field] for field in ("kind", "memory", "processes")},
        "callers": [site["caller"] for site in finding["sites"][:1]],
        "holders": [{name: each[name] for name in HOLDER_FIELDS} for each in finding["holders"]],
    }
    (folder / "expected.json").write_bytes(render_json(expected))


if __name__ == "__main__":
    keep(*sys.argv[1:])
