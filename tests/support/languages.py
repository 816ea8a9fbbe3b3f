"""Builds the test programs that are not in C or Python."""

import os
import subprocess

from support import MEMWHY, PROGRAMS, needs


def java_keeper(folder, java="java", *options):
    """The start of a command that runs Keeper.java. Any JDK from 11 on can run its classes."""
    needs("javac")
    compile_ = ["javac", "--release", "11", "-g", "-d", folder, PROGRAMS / "Keeper.java"]
    subprocess.run(compile_, check=True)
    return [java, *options, "-cp", folder, "Keeper"]


def go_program(folder, name, *flags, go="go"):
    needs(go)
    subprocess.run([go, "build", *flags, "-o", folder / name, PROGRAMS / f"{name}.go"], check=True)
    return folder / name


def source_of(report, finding):
    """Of the finding's limit."""
    return next(each["source"] for each in report["limits"] if each["id"] == finding["limit"])


def place_of(finding):
    caller = finding["sites"][0]["caller"]
    return os.path.basename(caller["file"]), caller["line"]


def report_text(*arguments):
    return subprocess.check_output([MEMWHY, "report", *arguments], text=True)
