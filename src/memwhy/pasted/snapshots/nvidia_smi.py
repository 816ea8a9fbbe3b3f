"""Reads `nvidia-smi`: its usual table, and its `--query` CSV of GPUs or of processes."""

import re
from dataclasses import replace

import numpy as np

from memwhy.pasted.interleaving import count_streams
from memwhy.pasted.parsed import GpuTrack, Parsed, Phase, reader
from memwhy.pasted.sizes import binary_size
from memwhy.pasted.text import Block
from memwhy.pasted.timestamps import Stamp
from memwhy.units import MIB

_DEVICE = re.compile(r"\| ?(\d+) (.+?) (?:on|off|tcc|wddm) ?\| ?[0-9a-f]+:[0-9a-f]+:", re.I)
_USE = re.compile(r"\|.*\| ?(\d+ ?MiB) ?/ ?(\d+ ?MiB) ?\|", re.IGNORECASE)
_PROCESS = re.compile(
    r"(?i)\| ?(\d+) (?:\S+ \S+ )?(\d{1,9}) (?:[CGM]|[CM]\+[CG]) (.+?) (\d+ ?MiB|N/A) ?\|"
)
_GPU_IDS = ("index", "uuid", "gpu_uuid", "pci_bus_id", "gpu_bus_id", "serial")
_USED = ("memory_used", "used_gpu_memory", "used_memory")


def _add_process(
    parsed: Parsed, when: Stamp | None, gpu: str, pid: str, name: str, size: str
) -> None:
    parsed.gpus.setdefault(f"GPU {gpu}", GpuTrack())
    parsed.instance("nvidia-smi", int(pid), int(pid), name)
    track = parsed.on_gpus[f"GPU {gpu}", int(pid)]
    if (size_bytes := binary_size(size, MIB)) is not None:
        track.add(when, used=size_bytes)


@reader(Phase.TOOL, "mib")
def table(block: Block, parsed: Parsed) -> None:
    device, is_table = None, block.has("nvidia-smi 0", "memory-usage", "gpu memory |")
    for line in block:
        if named := _DEVICE.match(line.whole):
            device = parsed.gpus[f"GPU {named[1]}"]
            device.name = named[2]
        elif device and (use := _USE.match(line.whole)):
            device.total_bytes = binary_size(use[2])
            device.add(line.when, used=binary_size(use[1]) or 0)
            device = None
        elif row := _PROCESS.fullmatch(line.whole):
            _add_process(parsed, line.when, *row.groups())
        elif not (is_table and line.whole.startswith(("|", "+-"))):
            continue
        line.take()


@reader(Phase.TOOL, "[mib]", "[mi b]", "[ mib")
def query(block: Block, parsed: Parsed) -> None:
    columns: list[str] = []
    for line in block:
        cells = [cell.strip() for cell in re.split(r"[;\t,]", line.raw.replace('"', ""))]
        row = dict(zip(columns, cells, strict=False))
        used = next((row[name] for name in _USED if name in row), "")
        if len(cells) != len(columns) or binary_size(used) is None:
            names = [re.sub(r"[\W_]+", "_", x.lower().partition("[")[0].strip()) for x in cells]
            if {*names} & {*_USED} and "[" in line.raw:
                columns = names
                line.take()
            continue
        when = (block.text.name, line.at, row["timestamp"]) if row.get("timestamp") else line.when
        number = next((row[name] for name in _GPU_IDS if row.get(name)), "0")
        if re.fullmatch(r"\d{1,9}", row.get("pid", "")):
            name = row.get("process_name") or row.get("name") or ""
            _add_process(parsed, when, number, row["pid"], name, used)
        else:
            device = parsed.gpus[f"GPU {number}"]
            device.name = row.get("name", device.name)
            device.total_bytes = binary_size(row.get("memory_total", ""), MIB)
            device.add(when, used=binary_size(used, MIB) or 0)
        line.take()
    # With no `index` in the query, the rows of a host's GPUs are interleaved.
    whole = None if {*columns} & {*_GPU_IDS, "pid"} or not columns else parsed.gpus.get("GPU 0")
    if whole and (count := count_streams(np.array([each["used"] for each in whole.samples]))) > 1:
        for turn in range(count):
            stamps, samples = whole.stamps[turn::count], whole.samples[turn::count]
            parsed.gpus[f"GPU {turn}"] = replace(whole, stamps=stamps, samples=samples)
        reading = f"The rows were read as {count} GPUs in turn."
        parsed.assume(reading, "Add `index` to --query-gpu.")
