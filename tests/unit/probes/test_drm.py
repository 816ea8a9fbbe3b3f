"""AMD and Intel GPUs, from samples of what their drivers write. No real GPU is used."""

import ctypes
import struct

import pytest
from support import MIB

from memwhy.probes.gpus import drm, intel

AMD, INTEL = "0000:03:00.0", "0000:08:00.0"


@pytest.fixture
def client(tmp_path):
    def client(driver, address, id_, **fields):
        lines = {"driver": driver, "pdev": address, "client-id": id_}
        lines |= {name.replace("_", "-"): value for name, value in fields.items()}
        text = "pos:\t0\n" + "".join(f"drm-{name}: \t{value}\n" for name, value in lines.items())
        (tmp_path / "fdinfo").write_text(text)
        return drm.read_client(str(tmp_path / "fdinfo"))

    return client


def write(folder, files):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")


def test_a_drm_client_counts_once(tmp_path, client):
    write(tmp_path / AMD, {"mem_info_vram_total": 16 << 30, "mem_info_vram_used": 3 << 30})
    both = client("amdgpu", AMD, 7, memory_vram="2048 KiB", resident_vram="2 MiB")
    clients = {
        10: [both, both, client("amdgpu", AMD, 8, memory_vram="1024 KiB")],
        11: [both, client("xe", INTEL, 7, resident_vram0="4096", total_vram0="8 MiB")],
    }
    first, second = drm.devices(clients, str(tmp_path))
    assert (first.processes, first.total_bytes) == ({10: 3 * MIB}, 16 << 30)
    assert (second.processes, second.total_bytes) == ({11: 4096}, None)


def test_the_host_memory_that_a_gpu_uses_is_counted(tmp_path, client):
    # amdgpu_fdinfo.c names TTM's placements vram, gtt and cpu. The last two are the host's pages.
    write(tmp_path / AMD, {"mem_info_gtt_total": 8 << 30, "mem_info_gtt_used": 1 << 30})
    amd = client("amdgpu", AMD, 1, memory_gtt="512 MiB", resident_gtt="512 MiB", memory_cpu="8 MiB")
    built_in = client("i915", "0000:00:02.0", 1, resident_system0="5 MiB", total_cycles_rcs="99")
    first, second = drm.devices({10: [amd], 11: [built_in]}, str(tmp_path))
    assert (first.processes, first.free_bytes) == ({10: 520 * MIB}, 7 << 30)
    assert (second.processes, second.total_bytes) == ({11: 5 * MIB}, None)
    assert first.is_host_memory
    assert second.is_host_memory


def intel_total(tmp_path, client, driver):
    (device,) = drm.devices({1: [client(driver, INTEL, 1, resident_local0="1 MiB")]}, str(tmp_path))
    return device.total_bytes


def test_intels_total_is_the_sum_of_its_tiles(tmp_path, client):
    write(tmp_path / INTEL, {f"tile{n}/physical_vram_size_bytes": hex(8 << 30) for n in (0, 1)})
    assert intel_total(tmp_path, client, "xe") == 16 << 30


@pytest.mark.parametrize("driver", ["xe", "i915"])
def test_intels_total_is_asked_of_the_driver(tmp_path, client, monkeypatch, driver):
    """Laid out as in the kernel's include/uapi/drm/xe_drm.h and i915_drm.h."""
    write(tmp_path, {f"{INTEL}/drm/renderD129": "", "renderD129": ""})
    regions = [(0, 64 << 30), (1, 12 << 30)]  # the host's, and the card's

    def read_write(number, size):
        return 3 << 30 | size << 16 | ord("d") << 8 | 0x40 + number

    def answer(size, address, header):
        data = header + b"".join(struct.pack("HHIQ9Q", c, 0, 0, s, *[0] * 9) for c, s in regions)
        assert size in (0, len(data))
        ctypes.memmove(address, data, size)
        return len(data)

    def xe(_, request, argument):
        extensions, query, size, data, *reserved = struct.unpack("QIIQ2Q", argument)
        assert (request, extensions, query, reserved) == (read_write(0, 40), 0, 1, [0, 0])
        struct.pack_into("I", argument, 12, answer(size, data, struct.pack("II", 2, 0)))

    def i915(_, request, argument):
        count, flags, item = struct.unpack("IIQ", argument)
        query, size, _, data = struct.unpack("QiIQ", ctypes.string_at(item, 24))
        assert (request, count, flags, query) == (read_write(0x39, 16), 1, 0, 4)
        ctypes.c_int.from_address(item + 8).value = answer(size, data, struct.pack("I12x", 2))

    monkeypatch.setattr(drm, "NODES", str(tmp_path))
    monkeypatch.setattr(intel.fcntl, "ioctl", xe if driver == "xe" else i915)
    assert intel_total(tmp_path, client, driver) == 12 << 30
