"""Jobs for PyTorch's CUDA allocator. Usage: on_gpu.py JOB [SECONDS]

They run on a real GPU, or on the rig in benchmarks/cases/gpu-torch, whose `device` module sends
every tensor to that allocator.
"""

import collections
import json
import os
import sys
import time

import torch

if torch.cuda.is_available():
    torch.set_default_device("cuda")
    stats = torch.cuda.memory_stats

    def totals():
        return [stats()[f"{name}_bytes.all.current"] for name in ("allocated", "reserved")]
else:
    import device

    def totals():
        return [device._graft.stat_bytes(which) for which in (0, 1)]


def steps():
    end_s = time.monotonic() + float(sys.argv[2])
    while time.monotonic() < end_s:
        yield
        time.sleep(0.04)


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(1024, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 1024)
    return torch.nn.Sequential(*layers)


def still():
    """Stops in the middle of a step, with every kind of tensor alive."""
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(8, 1024)).sum().backward()
    optimizer.step()
    table = torch.ones(6 << 20)
    views = [table[start:] for start in range(50)]
    del table
    loss = model(torch.randn(1024, 1024)).square().sum()
    print(json.dumps([os.getpid(), *totals()]), flush=True)
    sys.stdin.read()
    return views, loss


def results():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with torch.profiler.profile(profile_memory=True) as profiler:
        for _ in range(5):
            loss = model(torch.randn(64, 1024)).square().mean()
            loss.backward()
            optimizer.step()
    events = profiler.profiler.kineto_results.events()
    sizes = [
        x.nbytes() for x in events if x.name() == "[memory]" and "CUDA" in str(x.device_type())
    ]
    print(json.dumps([loss.item().hex(), totals(), len(sizes), sum(sizes)]))


def slices():
    rows = []
    for _ in steps():
        rows.append(torch.ones(128, 2048)[-1])


def graphs():
    model, total = network(), 0
    for _ in steps():
        total = total + model(torch.randn(64, 1024)).mean()


def bounded():
    recent = collections.deque(maxlen=2000)
    for _ in steps():
        recent.append(torch.ones(1 << 17))


def too_large():
    model = network()
    time.sleep(float(sys.argv[2]))
    torch.empty(1 << 42, dtype=torch.uint8)
    return model


class Nested(torch.autograd.Function):
    """Past a depth of 60, the engine hands a nested backward pass to a thread of its own."""

    @staticmethod
    def forward(context, value, depth):
        context.depth = depth
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            if context.depth:
                Nested.apply(gradient.new_ones(1, requires_grad=True), context.depth - 1).backward()
            else:
                # The default device does not reach the engine's threads.
                weights = gradient.new_ones(16 << 20, requires_grad=True)
                (weights * 2).sum().backward()
        return gradient, None


def on_a_worker():
    Nested.apply(torch.ones(1, requires_grad=True), 60).backward()
    time.sleep(1)


globals()[sys.argv[1]]()
