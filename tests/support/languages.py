"""Builds the test programs that are not in C or Python."""

import subprocess

from support import PROGRAMS, needs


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
