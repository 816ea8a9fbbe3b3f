"""Exports the allocation sites as a pprof profile, with the sample types `growth` and `peak`."""

import gzip
import zlib
from typing import Any

from google.protobuf import descriptor_pb2, message, message_factory

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.report.history import sites_at_peak, sites_of_growth
from memwhy.errors import MemwhyError
from memwhy.model.report import Report, StackFrame
from memwhy.model.sites import Frame
from memwhy.render.description.calls import call_name
from memwhy.render.mask import AnyMask
from memwhy.render.text import printable

MOST_BYTES = 256 << 20  # the most that `is_own` decompresses: far more than any of our profiles
# The part of pprof's profile.proto that is used: each field's number and type. "*" marks a repeated
# field, and an empty type is int64.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Profile": {
        "sample_type": (1, "*ValueType"),
        "sample": (2, "*Sample"),
        "location": (4, "*Location"),
        "function": (5, "*Function"),
        "string_table": (6, "*string"),
        "time_nanos": (9, ""),
        "duration_nanos": (10, ""),
        "default_sample_type": (14, ""),
    },
    "ValueType": {"type": (1, ""), "unit": (2, "")},
    "Sample": {"location_id": (1, "*"), "value": (2, "*")},
    "Location": {"id": (1, ""), "line": (4, "*Line")},
    "Line": {"function_id": (1, ""), "line": (2, "")},
    "Function": {"id": (1, ""), "name": (2, ""), "filename": (4, "")},
}


def _new_profile() -> Any:
    """Return an empty Profile message, built from `_MESSAGES` so that no generated code is
    needed."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="profile.proto", syntax="proto3")
    for kind_name, fields in _MESSAGES.items():
        add = file.message_type.add(name=kind_name).field.add
        for name, (number, spec) in fields.items():
            label = field.LABEL_REPEATED if "*" in spec else field.LABEL_OPTIONAL
            kind = spec.lstrip("*")
            scalar = {"": field.TYPE_INT64, "string": field.TYPE_STRING}.get(kind)
            typed: Any = {"type": scalar} if scalar else {"type_name": kind}
            add(name=name, number=number, label=label, **typed)
    return message_factory.GetMessages([file])["Profile"]()


def is_own(path: str) -> bool:
    """True if the file is a pprof profile with this export's sample types."""
    profile = _new_profile()
    try:
        with gzip.open(path) as file:
            profile.ParseFromString(file.read(MOST_BYTES))
    except (gzip.BadGzipFile, EOFError, zlib.error, message.DecodeError):
        return False
    return list(profile.string_table[:4]) == ["", "growth", "bytes", "peak"]


def export(job: Job, report: Report, mask: AnyMask) -> bytes:
    """Return the profile. Raise `MemwhyError` if the recording has no stacks."""
    columns = {"growth": sites_of_growth(job, report), "peak": sites_at_peak(job)}
    sites = [site for site in columns["growth"] | columns["peak"] if site.stack]
    if not sites:
        raise MemwhyError("there are no stacks to export. Record the job with `memwhy run`.")
    profile = _new_profile()
    strings: dict[str, int] = {"": 0}
    locations: dict[Frame, int] = {}

    def string(text: str) -> int:
        return strings.setdefault(printable(text), len(strings))

    def location(frame: Frame) -> int:
        if frame not in locations:
            locations[frame] = id_ = len(locations) + 1
            bare = StackFrame(None, None, None, frame.library, frame.address, False)
            name, file = frame.function or call_name(bare), frame.file or frame.library or ""
            # pprof drops whatever is in angle brackets, and so would lose <module>.
            name = name.strip("<>") if frame.is_python else name
            profile.function.add(id=id_, name=string(name), filename=string(file))
            profile.location.add(id=id_).line.add(function_id=id_, line=frame.line or 0)
        return locations[frame]

    for name in columns:
        profile.sample_type.add(type=string(name), unit=string("bytes"))
    for site in sites:
        sizes = [round(column.get(site, 0)) for column in columns.values()]
        profile.sample.add(location_id=map(location, site.stack), value=sizes)
    profile.default_sample_type = string("growth" if columns["growth"] else "peak")
    profile.duration_nanos = int(job.recording.duration_s * 1e9)
    profile.time_nanos = int(job.recording.started_wall_s * 1e9)
    profile.string_table.extend(strings)
    return gzip.compress(profile.SerializeToString(), mtime=0)
