"""A cure for `memwhy try`: the newest release of one package, in a copy of the environment."""

import os
from collections.abc import Sequence

from packaging.version import Version

from memwhy.bisect.isolation.sandbox import TrialSetup
from memwhy.bisect.package import TargetPackage
from memwhy.bisect.tools import TrialError
from memwhy.bisect.workspace import Workspace


class Upgrade:
    """The upgrade of the package `name`, in the environment that `command` runs in."""

    def __init__(self, command: Sequence[str], name: str, workspace: Workspace) -> None:
        """Raises `TrialError` or `MemwhyError` if there is no newer release to try."""
        self._command, self._workspace = command, workspace
        self._package = package = TargetPackage(command, name)
        if not package.installed:
            raise TrialError("it is not installed in the job's environment")
        releases = package.releases
        ready = [each for each in releases.finals if releases.has_wheel[each]] or releases.finals
        self.name, self.version = package.name, ready[-1]
        if Version(self.version) <= Version(package.installed):
            raise TrialError(f"{package.installed} is the newest that has a build for this Python")

    @property
    def command(self) -> tuple[str, ...]:
        """The command with which the user can make this upgrade in their own environment."""
        origin, wanted = self._package.origin, f"{self.name}=={self.version}"
        if self._package.is_from_conda:
            return "conda", "install", "--prefix", os.fspath(origin.prefix), wanted
        if "pip" in origin.pip or "pip" in origin.conda:
            return os.fspath(origin.python or "python"), "-m", "pip", "install", wanted
        return "uv", "pip", "install", "--python", os.fspath(origin.python or "python"), wanted

    def prepare(self) -> TrialSetup:
        """Install the release in a copy, and return how to run the job there."""
        copy = self._package.copy_in(self._workspace)
        return self._package.setup(copy, self.version, self._command, self._workspace)
