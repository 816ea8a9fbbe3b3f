"""Adds up a process's mappings by kind, for the formats that list them."""

from memwhy.pasted.evidence import Instance

_SHARED_MEMORY = ("/dev/shm/", "/memfd:", "memfd:", "/SYSV", "/dev/zero", "zero", "[ shmid")


def add_mapping(
    instance: Instance, name: str, is_shared: bool, rss: float, anonymous: float, pss: float | None
) -> None:
    sample = instance.samples[-1]
    kind = "shared" if is_shared and name.startswith(_SHARED_MEMORY) else "file"
    sizes = {"anonymous": 0.0, "file": 0.0, "shared": 0.0} | {"anonymous": anonymous}
    sizes |= {kind: rss - anonymous, "stacks": anonymous * ("stack" in name and "[" in name)}
    if pss is not None:
        own = pss * anonymous / rss if rss else 0
        sizes |= {"pss": pss, "anonymous_pss": own, "shared_pss": (pss - own) * (kind == "shared")}
    for key, size in sizes.items():
        sample[key] = sample.get(key, 0) + size
    if name and not name.startswith("["):
        path = name if name.startswith("/") else f"/{name}"
        instance.regions[f"{kind}-region", path] += int(rss - anonymous)
        instance.regions["anonymous-region", path] += int(anonymous)
