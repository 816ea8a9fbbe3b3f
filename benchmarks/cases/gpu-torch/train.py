import sys

import device
import torch

mode, seconds = sys.argv[1:]
model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
history = []
for _ in device.steps(seconds):
    batch = torch.randn(256, 64)
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    score = model(batch).mean()
    history.append(score if mode == "graphs" else score.item())
