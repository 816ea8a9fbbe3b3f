"""Five hundred generated handlers, each of which keeps a buffer on a line of its own."""

import importlib
import pathlib
import time

source = "".join(
    f"def on_{n}(kept):\n    kept.append(bytearray(b'x') * 250_000)\n" for n in range(500)
)
pathlib.Path("generated.py").write_text(source)
generated = importlib.import_module("generated")
kept = []
for step in range(1200):
    getattr(generated, f"on_{step % 500}")(kept)
    time.sleep(0.012)
