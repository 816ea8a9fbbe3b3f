"""Builds the test programs that are not in C or Python."""

import os

from support import PROGRAMS, memwhy_inline, needs
from support.building import build_into


def java_keeper(folder, java="java", *options):
    """The start of a command that runs Keeper.java. Any JDK from 11 on can run its classes."""
    needs("javac")
    source = PROGRAMS / "Keeper.java"
    build_into(folder, lambda place: ["javac", "--release", "11", "-g", "-d", place, source])
    return [java, *options, "-cp", folder, "Keeper"]


def go_program(folder, name, *flags, go="go"):
    needs(go)
    source = PROGRAMS / f"{name}.go"
    build_into(folder, lambda place: [str(go), "build", *flags, "-o", place / name, source])
    return folder / name


def source_of(report, finding):
    """Of the finding's limit."""
    return next(each["source"] for each in report["limits"] if each["id"] == finding["limit"])


def place_of(finding):
    caller = finding["sites"][0]["caller"]
    return os.path.basename(caller["file"]), caller["line"]


def report_text(*arguments):
    done = memwhy_inline("report", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout
