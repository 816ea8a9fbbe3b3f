"""Makes and changes conda environments, with whichever of micromamba, mamba and conda is there."""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from memwhy.bisect.environments import CondaPackage
from memwhy.bisect.tools import Failed, output_of
from memwhy.errors import MemwhyError


def tool() -> str:
    names = [
        "micromamba",
        os.environ.get("MAMBA_EXE"),
        "mamba",
        os.environ.get("CONDA_EXE"),
        "conda",
    ]
    found = next((path for name in names if name and (path := shutil.which(name))), None)
    if found is None:
        raise MemwhyError("this is a conda environment. Put micromamba or conda on PATH.")
    return found


def _call(*arguments: str | Path) -> str:
    # Copies must not appear in the user's list of environments.
    return output_of([tool(), *arguments], None, {**os.environ, "CONDA_REGISTER_ENVS": "false"})


def _channels(packages: Iterable[CondaPackage]) -> list[str]:
    """Those that the environment was made from, mirrors and all."""
    channels = dict.fromkeys(package.channel for package in packages if package.url)
    return ["--override-channels", *(word for each in channels for word in ("-c", each))]


# Each is told to --copy: it would link to its cache, and so to the files of the user's environment.
def create(prefix: Path, packages: Mapping[str, CondaPackage]) -> None:
    """Exactly these builds, with no solver."""
    if lost := [name for name, package in packages.items() if not package.url]:
        raise Failed(f"conda does not say where {lost[0]} came from")
    urls = [packages[name].url for name in sorted(packages, key=lambda name: name != "python")]
    listing = prefix.with_name("explicit.txt")
    listing.write_text("\n".join(["@EXPLICIT", *urls, ""]))
    _call("create", "-qy", "--copy", "-p", prefix, "--file", listing)


def solve(prefix: Path, packages: Mapping[str, CondaPackage]) -> None:
    """These versions, in whichever builds go together."""
    specs = [f"{name}=={each.version}" for name, each in packages.items() if name != "python_abi"]
    _call("create", "-qy", "--copy", "-p", prefix, *_channels(packages.values()), *specs)


def install(prefix: Path, name: str, version: str, packages: Mapping[str, CondaPackage]) -> None:
    python = (
        [f"python=={packages['python'].version}"] if packages.keys() - {name} >= {"python"} else []
    )
    arguments = [
        "install",
        "-qy",
        "--copy",
        "-p",
        str(prefix),
        *_channels([packages[name], *packages.values()]),
    ]
    try:
        _call(*arguments, "--freeze-installed", f"{name}=={version}")
    except Failed:
        _call(*arguments, f"{name}=={version}", *python)


def releases(name: str, packages: Mapping[str, CondaPackage]) -> set[str]:
    """Those with a build for this environment's Python, or for any."""
    answer = json.loads(_call("search", "--json", *_channels([packages[name]]), name))
    builds = answer["result"]["pkgs"] if "result" in answer else answer.get(name, [])
    short = ".".join(packages["python"].version.split(".")[:2]) if "python" in packages else ""

    def fits(depends: list[str]) -> bool:
        abis = [spec.split()[1] for spec in depends if spec.startswith("python_abi ")]
        return name == "python" or all(abi.startswith(f"{short}.") for abi in abis)

    return {each["version"] for each in builds if each["name"] == name and fits(each["depends"])}
