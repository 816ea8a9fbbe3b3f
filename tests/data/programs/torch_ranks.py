"""Two ranks exchange tensors, and the second keeps them."""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
kept = []
for _ in range(500):
    gradient = torch.ones(100_000)
    dist.all_reduce(gradient)
    if dist.get_rank() == 1:
        kept.append(gradient.clone())
    time.sleep(0.05)
dist.destroy_process_group()
