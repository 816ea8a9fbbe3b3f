"""Ten logits a step are kept for a histogram. The slice is detached, but it is a view."""

import sys
import time

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(4000, 16), nn.Linear(16, 4000))
first_token = []
end = time.time() + 25
while time.time() < end:
    ids = torch.randint(4000, (4, int(torch.randint(40, 96, ()))))
    logits = model(ids[:, :-1])
    nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
    model.zero_grad()
    kept = logits[0, 0, :10].detach()
    first_token.append(kept.clone() if sys.argv[1] == "clone" else kept)
    time.sleep(0.2)
