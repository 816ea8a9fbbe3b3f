"""Encodes a result as indented JSON that is safe to print in a terminal."""

import json
import re

import msgspec

from memwhy.render.text import is_control


def _escaped(match: re.Match[str]) -> str:
    return json.dumps(match[0])[1:-1] if is_control(match[0]) else match[0]


def render_json(result: object) -> bytes:
    """Return a result's JSON as UTF-8, with a final newline."""
    # msgspec cannot encode numpy's scalars, so the hook converts them to floats.
    text = msgspec.json.format(msgspec.json.encode(result, enc_hook=float), indent=2).decode()
    # JSON escapes only the ASCII controls, but a terminal acts on Unicode's too.
    return re.sub(r"[^\x00-\x7e]", _escaped, text).encode() + b"\n"
