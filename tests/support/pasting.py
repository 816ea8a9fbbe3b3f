"""Reports on text, as if it had been pasted."""

from memwhy.comparison.threads import relate
from memwhy.diagnose import diagnose
from memwhy.model.pasted import Hints
from memwhy.pasted import read_pasted
from support import ROOT

PASTED = ROOT / "tests" / "data" / "pasted"
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def sample(name):
    return (PASTED / name).read_text()


def recording_of(text, **hints):
    data = text if isinstance(text, bytes) else text.encode()
    return relate(read_pasted({"the text": data}, Hints(**hints)))


def report_of(text, **hints):
    return diagnose(recording_of(text, **hints))


def labels(report, ids):
    return [each.label for each in report.processes if each.id in ids]


def sizes(report):
    return {each.label: each.peak_rss_bytes for each in report.processes}


def caveats(report):
    return " ".join(f"{spot.summary} {spot.advice}" for spot in report.blind_spots)


def collapsed(text):
    """As a web page shows it outside a code block."""
    return "\n".join(" ".join(line.split()) for line in text.splitlines()) + "\n"
