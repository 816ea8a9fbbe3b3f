"""The tutorial's commands run, and say what it shows."""

import re
import subprocess

from support import ROOT

# What does not depend on the machine: a verdict, a holder's path, and a line of the job.
_FIXED = re.compile(
    r"^[A-Z]{4,}(?=  )|Kept by +[\w.]+|> key > .*|serve\.py:\d+ in \w+", re.MULTILINE
)


def test_the_tutorial(tmp_path):
    text = (ROOT / "docs" / "tutorial.md").read_text()
    steps = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.DOTALL)
    checked = []
    for commands, shown in steps:
        printed = subprocess.check_output(
            ["sh", "-ec", commands], cwd=tmp_path, stderr=subprocess.STDOUT, text=True
        )
        checked += (expected := _FIXED.findall(shown))
        assert set(expected) <= set(_FIXED.findall(printed)), printed
    assert {"LEAK", "HEALTHY", "IMPROVEMENT", "serve.py:7 in __init__"} <= set(checked)
    assert "Repository.first_byte" in (tmp_path / "before.html").read_text()
