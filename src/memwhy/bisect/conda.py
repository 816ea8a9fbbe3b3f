"""Makes and changes copies of conda environments, with micromamba, mamba or conda.

Every install passes `--copy`. Without it, conda hard-links to the files in its cache, which the
user's environment shares, so a trial that wrote to one would change the original.
"""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from memwhy.bisect.environments import CondaPackage
from memwhy.bisect.tools import TrialError, output_of
from memwhy.errors import MemwhyError


def tool() -> str:
    """Return the path of the fastest conda program that is installed."""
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
    """Return the flags that select the channels these packages came from, mirrors included."""
    channels = dict.fromkeys(package.channel for package in packages if package.url)
    return ["--override-channels", *(word for each in channels for word in ("-c", each))]


def create(prefix: Path, packages: Mapping[str, CondaPackage]) -> None:
    """Make an environment at `prefix` with exactly these builds. No solver runs."""
    if without_url := [name for name, package in packages.items() if not package.url]:
        raise TrialError(f"conda does not say where {without_url[0]} came from")
    urls = [packages[name].url for name in sorted(packages, key=lambda name: name != "python")]
    listing = prefix.with_name("explicit.txt")
    listing.write_text("\n".join(["@EXPLICIT", *urls, ""]))
    _call("create", "-qy", "--copy", "-p", prefix, "--file", listing)


def solve(prefix: Path, packages: Mapping[str, CondaPackage]) -> None:
    """Make an environment at `prefix` with these versions, in whichever builds go together."""
    specs = [f"{name}=={each.version}" for name, each in packages.items() if name != "python_abi"]
    _call("create", "-qy", "--copy", "-p", prefix, *_channels(packages.values()), *specs)


def install(prefix: Path, name: str, version: str, packages: Mapping[str, CondaPackage]) -> None:
    """Install one release in the environment at `prefix`, which holds `packages`.

    The other packages stay as they are if they can. Failing that, all but Python may change.
    """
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
    except TrialError:
        _call(*arguments, f"{name}=={version}", *python)


def releases(name: str, packages: Mapping[str, CondaPackage]) -> set[str]:
    """Return the versions of `name` that have a build for the Python in `packages`, or for any."""
    answer = json.loads(_call("search", "--json", *_channels([packages[name]]), name))
    builds = answer["result"]["pkgs"] if "result" in answer else answer.get(name, [])
    python_minor = (
        ".".join(packages["python"].version.split(".")[:2]) if "python" in packages else ""
    )

    def fits(depends: list[str]) -> bool:
        abis = [spec.split()[1] for spec in depends if spec.startswith("python_abi ")]
        return name == "python" or all(abi.startswith(f"{python_minor}.") for abi in abis)

    return {each["version"] for each in builds if each["name"] == name and fits(each["depends"])}
