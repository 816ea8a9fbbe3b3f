import sys

import numpy as np

chunks = [np.full(1 << 20, float(number)) for number in range(12)]
total = 0
for position in range(len(chunks)):
    total += chunks[position].sum()
result = np.full(14 << 20, total)
sys.stdin.read()
print(result[-1])
