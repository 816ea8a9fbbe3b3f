"""The newest release of one of the job's packages, in a copy of its environment."""

import os
from collections.abc import Sequence

from packaging.version import Version

from memwhy.bisect.isolation.shield import Stage
from memwhy.bisect.package import Package
from memwhy.bisect.tools import Failed
from memwhy.bisect.workshop import Workshop


class Upgrade:
    def __init__(self, command: Sequence[str], name: str, shop: Workshop) -> None:
        """Raises `Failed` or `MemwhyError` if there is no newer release to try."""
        self._command, self._shop = command, shop
        self._package = package = Package(command, name)
        if not package.installed:
            raise Failed("it is not installed in the job's environment")
        releases = package.releases
        ready = [each for each in releases.finals if releases.has_wheel[each]] or releases.finals
        self.name, self.version = package.name, ready[-1]
        if Version(self.version) <= Version(package.installed):
            raise Failed(f"{package.installed} is the newest that has a build for this Python")

    @property
    def command(self) -> tuple[str, ...]:
        """What installs it in the user's own environment."""
        origin, wanted = self._package.origin, f"{self.name}=={self.version}"
        if self._package.is_condas:
            return "conda", "install", "--prefix", os.fspath(origin.prefix), wanted
        if "pip" in origin.pip or "pip" in origin.conda:
            return os.fspath(origin.python or "python"), "-m", "pip", "install", wanted
        return "uv", "pip", "install", "--python", os.fspath(origin.python or "python"), wanted

    def prepare(self) -> Stage:
        copy = self._package.copy_in(self._shop)
        return self._package.stage(copy, self.version, self._command, self._shop)
