"""The sites as a pprof profile, with the sample types `growth` and `peak`."""

import gzip
from typing import Any

from google.protobuf import descriptor_pb2, message_factory

from memwhy.comparison.side import Side
from memwhy.diagnose.accounting.history import sites_at_peak, sites_of_growth
from memwhy.errors import MemwhyError
from memwhy.model.report import StackFrame
from memwhy.model.sites import Frame
from memwhy.render.text import call_name, printable

# The part of pprof's profile.proto that is used: each field's number, and its type if not int64.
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
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="profile.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        add = file.message_type.add(name=message).field.add
        for name, (number, written) in fields.items():
            label = field.LABEL_REPEATED if "*" in written else field.LABEL_OPTIONAL
            kind = written.lstrip("*")
            scalar = {"": field.TYPE_INT64, "string": field.TYPE_STRING}.get(kind)
            typed: Any = {"type": scalar} if scalar else {"type_name": kind}
            add(name=name, number=number, label=label, **typed)
    return message_factory.GetMessages([file])["Profile"]()


def export(side: Side) -> bytes:
    columns = {"growth": sites_of_growth(side.job, side.report), "peak": sites_at_peak(side.job)}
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
    profile.duration_nanos = int(side.recording.duration_s * 1e9)
    profile.time_nanos = int(side.recording.started_wall_s * 1e9)
    profile.string_table.extend(strings)
    return gzip.compress(profile.SerializeToString(), mtime=0)
