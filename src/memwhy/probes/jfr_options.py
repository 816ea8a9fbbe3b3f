"""Asks JVMs for Flight Recorder's samples of old objects, and finds the files that they leave.

The supervisor imports this before the job starts, so it stays with the cheapest modules.
"""

import os
from collections.abc import Mapping

FOLDER = "jfr"
# Only the `java` launcher of JDK 9 and later reads this, so javac and Java 8 are left alone.
VARIABLE = "JDK_JAVA_OPTIONS"
_SETTINGS = os.path.join(os.path.dirname(__file__), "old_objects.jfc")


def _folder(run_folder: str) -> str:
    return os.path.join(run_folder, f"{FOLDER}-{os.uname().nodename}")


def with_jfr(environment: Mapping[str, str], run_folder: str) -> dict[str, str]:
    """A JVM that is given a folder names its file there by its pid."""
    folder = _folder(run_folder)
    os.makedirs(folder, exist_ok=True)
    recording = f'name=memwhy,settings="{_SETTINGS}",filename="{folder}",path-to-gc-roots=true'
    ours = f"'-XX:StartFlightRecording={recording},dumponexit=true' -Xlog:jfr*=error"
    return {**environment, VARIABLE: f"{environment.get(VARIABLE, '')} {ours}".lstrip()}


def files_of(run_folder: str, pid: int) -> list[str]:
    folder = _folder(run_folder)
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [os.path.join(folder, name) for name in names if name.startswith(f"hotspot-pid-{pid}-")]
