"""The HotSpot JVM: its heaps and their limits, how it dies at each, and its native callers.
It may import the model, and what runtimes share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec

from memwhy.model.recording import Host, Process
from memwhy.model.roles import Launch, script_role
from memwhy.model.sites import Site
from memwhy.runtimes.interface import Bound, Heap, Runtime
from memwhy.runtimes.jvm import heaps, limits, native


class Jvm(Runtime):
    def role(self, launch: Launch) -> str | None:
        return script_role(launch, has_short_options=False) if launch.program == "java" else None

    def heaps(self, process: Process) -> Iterator[Heap]:
        return heaps.heaps_of(process)

    def heap_of(self, site: Site) -> str | None:
        return native.heap_of(site)

    def is_start_up(self, site: Site) -> bool:
        return native.is_housekeeping(site)

    def kind_of(self, site: Site) -> str | None:
        is_jni = site.kind != "shared" and not native.heap_of(site) and native.method_of(site)
        return "java-jni" if is_jni else None

    def advice(self, process: Process, sites: Sequence[Site]) -> str | None:
        return native.advice(sites[0])

    def warning(self, process: Process) -> str | None:
        if not any("jnijavacpp" in path for path in process.libraries):
            return None
        return "JavaCPP's own cap on RSS (org.bytedeco.javacpp.maxPhysicalBytes) may come first."

    def packages(self, process: Process) -> Mapping[str, str]:
        jars = {}
        with suppress(msgspec.DecodeError):
            jars = msgspec.json.decode(process.facts.get("java-jars", "{}"), type=dict[str, str])
        jdk = {"java": version} if (version := process.facts.get("java-version")) else {}
        return {f"{name}.jar": version for name, version in jars.items()} | jdk

    def bounds(self, host: Host) -> Iterator[Bound]:
        return (bound for process in host.processes for bound in limits.bounds_of(process))

    def fatal_bound(self, process: Process, bounds: Mapping[str, Bound]) -> Bound | None:
        return limits.exhausted(process, bounds)
