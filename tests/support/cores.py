"""Takes core files, and damages them."""

import contextlib
import subprocess

from memwhy.errors import MemwhyError
from memwhy.holders.cores import contents_of_core
from support import needs


def take_core(pid, path):
    needs("gcore")
    subprocess.run(["gcore", "-o", path, str(pid)], capture_output=True, check=True)
    return path.with_name(f"{path.name}.{pid}").rename(path)


def read_damaged(whole, path, chance):
    """Changes some of a core's bytes, mostly in its headers and notes, and may cut it short. Any
    outcome but a result or a `MemwhyError` is a fault."""
    data = bytearray(whole)
    notes = whole.find(b"CORE\0")
    for _ in range(chance.randrange(1, 40)):
        start, size = chance.choice([(0, 2048), (notes, 16 << 10), (0, len(data))])
        at = min(start + chance.randrange(size), len(data) - 8) & ~3
        data[at : at + 4] = chance.choice([b"\0\0\0\0", b"\xff\xff\xff\x7f", chance.randbytes(4)])
    path.write_bytes(data[: chance.choice([None, None, chance.randrange(len(data))])])
    with contextlib.suppress(MemwhyError):
        return contents_of_core(str(path))
