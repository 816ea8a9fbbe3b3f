"""The jobs of the real-GPU check. They make plain device allocations, never managed ones."""

import os
import subprocess
import sys
import time

SECONDS = 15


def ticks(rate):
    start = time.monotonic()
    for index in range(SECONDS * rate):
        time.sleep(max(0, start + index / rate - time.monotonic()))
        yield index


def parent():
    import jax.numpy

    jax.numpy.ones(1000).block_until_ready()
    time.sleep(2)
    subprocess.run([sys.executable, __file__, "child"], check=False)


def child():
    import torch

    torch.ones(1, device="cuda")
    time.sleep(3)
    half = torch.cuda.get_device_properties(0).total_memory // 2
    held = torch.empty(half, dtype=torch.uint8, device="cuda")
    time.sleep(3)
    del held


def growing():
    import torch

    kept = [torch.ones(8 << 20, dtype=torch.uint8, device="cuda") for _ in ticks(10)]
    del kept


def pinned():
    import torch

    kept = [torch.ones(2 << 20, dtype=torch.uint8).pin_memory() for _ in ticks(10)]
    del kept


def training(steps=None):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.Linear(4096, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in range(int(steps)) if steps else ticks(20):
        loss = model(torch.randn(256, 1024, device="cuda")).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(loss.item().hex())


def still():
    import torch

    held = torch.ones(1 << 30, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    print(os.getpid(), flush=True)
    sys.stdin.read()
    del held


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
