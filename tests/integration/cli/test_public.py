"""The public interface: flags, JSON fields, the stored format and the Python API.

Users' programs rely on these, so renaming or removing one needs a step in the changelog.
"""

import argparse
import contextlib
import gc
import json
import re
import subprocess
import sys
import weakref

import jsonschema
import pytest
from support import ROOT, memwhy

import memwhy as api
from memwhy.cli import build_parser
from memwhy.render.json import render_json
from memwhy.render.schema import RESULTS, schema_of
from memwhy.store import records
from memwhy.store.blocks import BlockReader, BlockWriter
from memwhy.store.records import ColumnsRecord

RECORDINGS = sorted(path.parent for path in ROOT.glob("tests/recordings/*/expected.json"))
READING_FLAGS = "--since --until --column --unit --meaning --dates --decimal"
RECORDING_FLAGS = "-o --output --for --limit --no-holders --max-size --on-problem --metrics"
RECORDING_FLAGS += " --hold --on-resolved --allow"
FLAGS = {
    "": "--version --completion",
    "run": f"{RECORDING_FLAGS} --follow --job-id --no-trace --jfr --heap-prof",
    "watch": f"{RECORDING_FLAGS} --name --cgroup --jfr",
    "ps": "--name --holders --for --json",
    "report": f"{READING_FLAGS} --json --html --no-mask --live -v --verbose"
    " --explain --allow --root",
    "try": "--for --json --unprotected",
    "compare": f"{READING_FLAGS} --json --html --no-mask --root",
    "bisect": "",
    "bisect git": "--good --bad --build --for --json --unprotected",
    "bisect package": "--good --bad --for --json --unprotected",
    "bisect env": "--for --json --unprotected",
    "check": f"{READING_FLAGS} --max-peak --max-gpu --max-growth --baseline --allow",
    "forecast": "--ranks --size --gpu --json",
    "export": f"{READING_FLAGS} --format -o --output --no-mask",
}


def parsers(parser, name=""):
    """Yield the name and the parser of each command and subcommand."""
    yield name, parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, each in action.choices.items():
                yield from parsers(each, f"{name} {word}".strip())


def schema(name):
    return json.loads((ROOT / "docs" / "schemas" / f"{name}.schema.json").read_text())


def test_every_flag_is_still_there_and_every_help_has_an_example():
    found = dict(parsers(build_parser()))
    assert found.keys() == FLAGS.keys()
    for name, parser in found.items():
        assert set(FLAGS[name].split()) <= parser._option_string_actions.keys()
        assert re.search(f"examples?:\n  memwhy {name}", parser.format_help())


def field_paths(node, definitions, prefix=""):
    """Yield the dotted path of each field of a schema, such as `findings.sites.caller.line`."""
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    for part in [*node.get("anyOf", []), *filter(None, [node.get("items")])]:
        yield from field_paths(part, definitions, prefix)
    for name, field in node.get("properties", {}).items():
        yield prefix + name
        yield from field_paths(field, definitions, f"{prefix}{name}.")


@pytest.mark.parametrize("name", ["report", "compare", "bisect"])
def test_every_documented_json_field_is_still_there(name):
    lines = (ROOT / "tests" / "data" / "documented_fields.txt").read_text().splitlines()
    released = {path for result, path in map(str.split, lines) if result == name}
    current = json.loads(schema_of(name))
    assert released
    assert released <= set(field_paths(current, current["$defs"]))


def test_the_stored_format_keeps_its_tags_and_fields():
    released = json.loads((ROOT / "tests" / "recordings" / "fields.json").read_text())
    stored = {kind.__struct_config__.tag: kind for kind in records.Record.__subclasses__()}
    for tag, fields in released["records"].items():
        assert set(fields.split()) <= set(stored[tag].__struct_encode_fields__)
    # Rows are arrays, so their fields keep their places.
    for row, name in ((records.Row, "readings"), (records.ShareRow, "shares")):
        assert " ".join(row.__struct_fields__).startswith(released["rows"][name])


@pytest.mark.parametrize("name", RESULTS)
def test_the_published_schemas_match_the_model(name):
    assert schema(name) == json.loads(schema_of(name)), "run `make schemas`"


def test_there_is_a_recording_of_every_kind_of_finding():
    expected = [json.loads((path / "expected.json").read_text()) for path in RECORDINGS]
    assert {each["finding"]["kind"] for each in expected} >= {
        *("leak", "fragmentation", "copy-on-write", "unshared-window", "gpu-hoarding", "spike"),
        *("out-of-memory", "levelled-off", "filling-reserve", "file-cache", "duplicated", "grew"),
    }
    holders = [holder for each in expected for holder in each.get("holders", [])]
    assert {holder["state"] for holder in holders} >= {"kept", "lost", "cycle"}


@pytest.mark.parametrize("folder", RECORDINGS, ids=lambda path: path.name)
def test_a_recording_of_format_1_opens_whole(folder):
    expected = json.loads((folder / "expected.json").read_text())
    report = json.loads(render_json(api.open(folder)))
    jsonschema.validate(report, schema("report"))
    files = [path for path in folder.glob("*/*/*") if path.stat().st_size]
    assert sum(len(list(BlockReader(str(path)))) for path in files) == expected["records"]
    assert sum(part["bytes"] for part in report["peak_parts"]) == report["peak_bytes"]
    assert [each["label"] for each in report["processes"]] == expected["labels"]
    finding = next(f for f in report["findings"] if expected["finding"].items() <= f.items())
    assert [site["caller"] for site in finding["sites"][:1]] == expected["callers"]
    for wanted, holder in zip(expected.get("holders", []), finding["holders"], strict=True):
        assert wanted.items() <= holder.items()


def test_api_results_match_the_json_and_render_as_text_and_html():
    leak, spike = (ROOT / "tests" / "recordings" / name for name in ("leak", "spike"))
    report, comparison = api.open(leak), api.compare(spike, api.open(str(leak)))
    assert render_json(report).decode() == memwhy("report", "--json", leak).stdout
    assert render_json(comparison).decode() == memwhy("compare", "--json", spike, leak).stdout
    jsonschema.validate(json.loads(render_json(comparison)), schema("compare"))
    assert report.findings[0].sites[0].caller.source in str(report)
    assert "LEAK</span>" in report._repr_html_()
    assert "REGRESSION</span>" in comparison._repr_html_()
    assert api.__all__ == ["MemwhyError", "compare", "mark", "open"]
    with pytest.raises(api.MemwhyError, match="does not exist"):
        api.open("nowhere")


def test_importing_memwhy_loads_no_other_package():
    # An editable install loads importlib.util to find the package.
    code = (
        "import sys, importlib.machinery, importlib.util; old = {*sys.modules}; "
        "import memwhy; print(*{*sys.modules} - old)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.partition(".")[0] for name in loaded} <= {"memwhy", "__future__"}


def test_completion_in_bash():
    script = memwhy("--completion", "bash").stdout
    ask = "COMP_WORDS=(memwhy report --li); COMP_CWORD=2; _shtab_memwhy; echo $COMPREPLY"
    assert subprocess.check_output(["bash", "-c", f"{script}\n{ask}"], text=True) == "--live\n"


@pytest.mark.parametrize("command", [["run", "--", "true"], ["ps"], ["watch", "1"]])
def test_on_another_system_recording_is_refused_plainly(command):
    code = "import sys; from memwhy.cli import main; sys.platform = 'darwin'; main()"
    done = subprocess.run([sys.executable, "-c", code, *command], capture_output=True, check=False)
    assert (done.returncode, b"recording needs Linux" in done.stderr) == (125, True)


def test_an_opened_recording_is_freed():
    report = api.open(ROOT / "tests" / "recordings" / "leak-java-heap")
    str(report), report._repr_html_()
    recording = report._side.recording
    held = [recording, *recording.processes.values()]
    held += [site for process in held[1:] for site in process.sites.sites]
    references = list(map(weakref.ref, held))
    del report, recording, held
    gc.collect(), gc.collect()  # the first pass empties the weak caches that hold the sites
    assert not any(reference() for reference in references)


@pytest.mark.parametrize("column", ["file", "anonymous", "swapped", "pss", "total"])
@pytest.mark.parametrize("folder", RECORDINGS, ids=lambda path: path.name)
def test_a_recording_that_lacks_a_column_still_opens(tmp_path, folder, column):
    for path in folder.glob("*/*/*"):
        found = list(BlockReader(str(path)))
        for each in (record for record in found if isinstance(record, ColumnsRecord)):
            each.names = [f"{name}?" if name == column else name for name in each.names]
        with contextlib.closing(BlockWriter(str(tmp_path / path.name))) as writer:
            writer.write(found)
    assert api.open(tmp_path).processes
