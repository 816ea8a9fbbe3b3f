"""The report as JSON."""

import json
import re

import msgspec

from memwhy.render.text import is_obeyed


def _escaped(found: re.Match[str]) -> str:
    return json.dumps(found[0])[1:-1] if is_obeyed(found[0]) else found[0]


def render_json(result: object) -> bytes:
    # A numpy number is a float to everyone but the encoder.
    text = msgspec.json.format(msgspec.json.encode(result, enc_hook=float), indent=2).decode()
    # JSON itself has only the ASCII controls escaped, but this may be shown in a terminal.
    return re.sub(r"[^\x00-\x7e]", _escaped, text).encode() + b"\n"
