"""A network on the CPU: make data, take two training steps, and predict."""

import torch

inputs, targets = torch.randn(60_000, 512), torch.randn(60_000, 16)
model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 16))
optimizer = torch.optim.Adam(model.parameters())
outputs = model(inputs)
loss = torch.nn.functional.mse_loss(outputs, targets)
features = torch.cat([inputs, inputs.square()], dim=1)
