"""Flight Recorder's samples of old objects: where each was made, and what keeps it.

The JDK that wrote the file reads it. Only names from the code are kept: of the descriptions, which
may quote the job's data, only a class's name and a collection's size.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from typing import Any

import msgspec

from memwhy.probes import jfr_options

TIMEOUT_S = 60
STACK_DEPTH = 32
_TOOL = ("-Xmx256m", "-XX:-UsePerfData", "-m", "jdk.jfr/jdk.jfr.internal.tool.Main", "print")
_OPTIONS = (jfr_options.VARIABLE, "JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS")
_AGE = re.compile(r"PT(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?")
_STATIC = 0x8


def _class_name(type_: dict[str, Any] | None) -> str:
    return re.sub(r"[/+]0x[0-9a-f]+.*", "", (type_ or {}).get("name") or "").replace("/", ".")


def _links(sample: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """From the object's own referrer towards the root, as far as a static field."""
    referrer = sample.get("referrer")
    while referrer and (holder := referrer.get("object")):
        field, description = referrer.get("field") or {}, holder.get("description") or ""
        size = re.fullmatch(r"Size: (\d+)", description)
        owner = re.fullmatch(r"Class Name: (\S+)", description)
        is_static = bool(owner and field.get("modifiers", 0) & _STATIC)
        yield {
            "type": _class_name({"name": owner[1]} if owner and is_static else holder.get("type")),
            "field": field.get("name"),
            "entries": int(size[1]) if size else None,
            "is_static": is_static,
        }
        referrer = None if is_static else holder.get("referrer")


def _sample(event: dict[str, Any]) -> dict[str, Any]:
    frames = (event.get("stackTrace") or {}).get("frames") or []
    age = _AGE.fullmatch(event.get("objectAge") or "")
    hours, minutes, seconds = (float(part or 0) for part in age.groups()) if age else (0, 0, 0)
    return {
        "type": _class_name(event["object"].get("type")),
        "age_s": 3600 * hours + 60 * minutes + seconds if age else None,
        "stack": [
            (_class_name(frame["method"]["type"]), frame["method"]["name"], frame["lineNumber"])
            for frame in frames
        ],
        "links": [*_links(event["object"])],
        "root": (event.get("root") or {}).get("type"),
    }


def read(java: str, path: str) -> list[dict[str, Any]]:
    """Nothing, if the file was cut short or the JDK has gone."""
    options = ["--json", "--stack-depth", str(STACK_DEPTH), "--events", "jdk.OldObjectSample"]
    environment = {name: value for name, value in os.environ.items() if name not in _OPTIONS}
    try:
        printed = subprocess.run(
            [java, *_TOOL, *options, path],
            env=environment,
            capture_output=True,
            timeout=TIMEOUT_S,
            check=True,
        )
        events = msgspec.json.decode(printed.stdout)["recording"]["events"]
        return [_sample(event["values"]) for event in events]
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError, KeyError, TypeError):
        return []
