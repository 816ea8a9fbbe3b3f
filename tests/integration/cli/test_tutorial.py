"""The tutorial's commands run as written, and print what the page shows."""

import re
import subprocess

from support import ROOT

# Output that is the same on every machine: a verdict, a holder's path, and a source line.
_STABLE_OUTPUT = re.compile(
    r"^[A-Z]{4,}(?=  )|Kept by +[\w.]+|> key > .*|serve\.py:\d+ in \w+", re.MULTILINE
)


def test_the_tutorials_commands_print_what_it_shows(tmp_path):
    text = (ROOT / "docs" / "tutorial.md").read_text()
    steps = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.DOTALL)
    checked = []
    for commands, shown in steps:
        printed = subprocess.check_output(
            ["sh", "-ec", commands], cwd=tmp_path, stderr=subprocess.STDOUT, text=True
        )
        checked += (expected := _STABLE_OUTPUT.findall(shown))
        assert set(expected) <= set(_STABLE_OUTPUT.findall(printed)), printed
    assert {"LEAK", "HEALTHY", "IMPROVEMENT", "serve.py:7 in __init__"} <= set(checked)
    assert "Repository.first_byte" in (tmp_path / "before.html").read_text()
