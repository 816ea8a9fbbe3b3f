import sys

import numpy as np

raw = np.ones(12 << 20)
doubled = raw * 2
total = doubled.sum() + raw.sum()
extra = np.full(6 << 20, total)
sys.stdin.read()
print(doubled[0], extra[0])
