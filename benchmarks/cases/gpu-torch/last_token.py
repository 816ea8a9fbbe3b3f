import sys

import device
import torch

head = torch.nn.Linear(32, 2048)
predictions = []
with torch.no_grad():
    for _ in device.steps(sys.argv[1]):
        logits = head(torch.randn(128, 32))
        predictions.append(logits[-1])
