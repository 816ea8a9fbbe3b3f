"""The HotSpot JVM: its heaps and their limits, its OutOfMemoryErrors, and its native callers. This
package may import the model, and the modules that runtimes share."""

from collections.abc import Iterator, Mapping, Sequence

from memwhy.model.recording import Host, Process
from memwhy.model.roles import Launch, script_role
from memwhy.model.sites import Site
from memwhy.runtimes.interface import Caveat, ManagedHeap, Runtime, RuntimeLimit
from memwhy.runtimes.jvm import heaps, java_frames, limits, native, old_objects
from memwhy.runtimes.jvm.counters import DIRECT, HEAP
from memwhy.runtimes.profiles import fact_of, pauses


class Jvm(Runtime):
    def role(self, launch: Launch) -> str | None:
        return script_role(launch, has_short_options=False) if launch.program == "java" else None

    def heaps(self, process: Process) -> Iterator[ManagedHeap]:
        return heaps.heaps_of(process)

    def heap_of(self, site: Site) -> str | None:
        return native.heap_of(site)

    def is_start_up(self, site: Site) -> bool:
        return native.is_housekeeping(site)

    def kind_of(self, site: Site) -> str | None:
        is_jni = site.kind != "shared" and not native.heap_of(site) and native.method_of(site)
        return "java-jni" if is_jni else None

    def advice(self, process: Process, sites: Sequence[Site]) -> str | None:
        advice = native.advice(sites[0])
        called = self.with_callers(process, {sites[0]: 1})
        if not advice or any(site.caller or site.is_python for site in called):
            return advice
        return f"{advice} {old_objects.callers_advice(process)}"

    def with_callers(self, process: Process, sizes: Mapping[Site, float]) -> Mapping[Site, float]:
        return java_frames.with_callers(process, sizes)

    def remarks(self, process: Process) -> Iterator[Caveat]:
        if paused := pauses(process, "java-pauses", "--jfr"):
            yield paused
        state, _, reason = process.facts.get("java-jfr", "").partition(" ")
        if state == "refused":
            yield Caveat(
                f"`--jfr` could not ask {process.label} while it ran, as {reason}.",
                "It takes JDK 11 or later, memwhy running as the JVM's user or as root, and no "
                "`-XX:+DisableAttachMechanism`.",
            )

    def settings(self, memory: str, is_leak: bool) -> Mapping[str, str]:
        if memory == DIRECT:  # each thread caches a buffer as large as the largest that it has used
            return {"JAVA_TOOL_OPTIONS": "-Djdk.nio.maxCachedBufferSize=262144"}
        is_roomy = memory == HEAP and not is_leak
        return (
            {"JAVA_TOOL_OPTIONS": "-XX:GCTimeRatio=4 -XX:MaxHeapFreeRatio=40"} if is_roomy else {}
        )

    def warning(self, process: Process) -> str | None:
        if not any("jnijavacpp" in path for path in process.libraries):
            return None
        return "JavaCPP's own cap on RSS (org.bytedeco.javacpp.maxPhysicalBytes) may come first."

    def packages(self, process: Process) -> Mapping[str, str]:
        jars = fact_of(process, "java-jars", dict[str, str]) or {}
        jdk = {"java": version} if (version := process.facts.get("java-version")) else {}
        return {f"{name}.jar": version for name, version in jars.items()} | jdk

    def bounds(self, host: Host) -> Iterator[RuntimeLimit]:
        return (bound for process in host.processes for bound in limits.bounds_of(process))

    def fatal_bound(
        self, process: Process, bounds: Mapping[str, RuntimeLimit]
    ) -> RuntimeLimit | None:
        return limits.exhausted(process, bounds)
