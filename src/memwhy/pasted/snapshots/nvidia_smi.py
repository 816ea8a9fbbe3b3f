"""`nvidia-smi`: its usual table, and its CSV of GPUs or of processes."""

import re
from dataclasses import replace

import numpy as np

from memwhy.pasted.evidence import Device, Reader, Track
from memwhy.pasted.sizes import binary_size
from memwhy.pasted.turns import count_turns
from memwhy.units import MIB

_DEVICE = re.compile(
    r"\| ?(\d+) (.+?) (?:on|off|tcc|wddm) ?\| ?[0-9a-f]+:[0-9a-f]+:", re.IGNORECASE
)
_USE = re.compile(r"\|.*\| ?(\d+ ?MiB) ?/ ?(\d+ ?MiB) ?\|", re.IGNORECASE)
_PROCESS = re.compile(
    r"\| ?(\d+) (?:\S+ \S+ )?(\d{1,9}) (?:[CGM]|[CM]\+[CG]) (.+?) (\d+ ?MiB|N/A) ?\|", re.IGNORECASE
)
_WHICH = ("index", "uuid", "gpu_uuid", "pci_bus_id", "gpu_bus_id", "serial")
_USED = ("memory_used", "used_gpu_memory", "used_memory")


class NvidiaSmi(Reader):
    cues = ("mib", "[mi b]")

    def begin(self) -> None:
        self._device: Device | None = None
        self._columns: list[str] = []
        self._is_unnumbered = False
        self._is_table = self.text.has("nvidia-smi 0", "memory-usage", "gpu memory |")

    def _add_process(self, gpu: str, pid: int, name: str, size: str, now: int | None) -> None:
        self.evidence.gpu(gpu)
        self.evidence.instance("nvidia-smi", pid, pid, name)
        size_bytes = binary_size(size, MIB)
        track = self.evidence.on_gpus.setdefault((gpu, pid), Track())
        if size_bytes is not None:
            track.add(now, used=size_bytes)

    def _take_csv(self, line: str) -> bool:
        if not self._columns and "[" not in line:
            return False
        cells = [cell.strip() for cell in re.split(r"[;\t,]", line.replace('"', ""))]
        names = [re.sub(r"[\W_]+", "_", cell.lower().partition("[")[0].strip()) for cell in cells]
        if any(name in _USED for name in names) and "[mib]" in line.lower().replace(" ", ""):
            self._columns = names
            return True
        row = dict(zip(self._columns, cells, strict=False))
        used = next((row[name] for name in _USED if name in row), "")
        if len(cells) != len(self._columns) or binary_size(used) is None:
            return False
        now = self.evidence.when(row.get("timestamp"))
        number = next((row[name] for name in _WHICH if row.get(name)), "0")
        if row.get("pid", "").isdecimal():
            name = row.get("process_name") or row.get("name") or ""
            self._add_process(f"GPU {number}", int(row["pid"]), name, used, now)
        else:
            device = self.evidence.gpu(f"GPU {number}")
            device.name = row.get("name", device.name)
            device.total_bytes = binary_size(row.get("memory_total", ""), MIB)
            device.add(now, used=binary_size(used, MIB) or 0)
            self._is_unnumbered = not any(row.get(name) for name in _WHICH)
        return True

    def take(self, line: str) -> bool:
        if not line.startswith(("|", "+-")):
            return self._take_csv(self.text.line)
        if device := _DEVICE.match(line):
            self._device = self.evidence.gpu(f"GPU {device[1]}")
            self._device.name = device[2]
        elif (use := _USE.match(line)) and self._device:
            self._device.total_bytes = binary_size(use[2])
            self._device.add(self.evidence.now, used=binary_size(use[1]) or 0)
            self._device = None
        elif row := _PROCESS.fullmatch(line):
            self._add_process(f"GPU {row[1]}", int(row[2]), row[3], row[4], self.evidence.now)
        else:
            return self._is_table
        return True

    def end(self) -> None:
        """With no `index` in the query, a host's GPUs take turns."""
        if not self._is_unnumbered:
            return
        whole = self.evidence.gpu("GPU 0")
        count = count_turns(np.array([sample["used"] for sample in whole.samples]))
        if count > 1:
            for turn in range(count):
                stamps, samples = whole.stamps[turn::count], whole.samples[turn::count]
                self.evidence.gpus[f"GPU {turn}"] = replace(whole, stamps=stamps, samples=samples)
            self.evidence.assume(
                f"The rows were read as {count} GPUs in turn.", "Add `index` to --query-gpu."
            )
