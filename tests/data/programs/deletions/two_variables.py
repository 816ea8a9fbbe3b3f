import sys

import numpy as np

left = np.ones(9 << 20)
right = np.ones(7 << 20)
score = left.sum() + right.sum()
grid = np.full(20 << 20, score)
sys.stdin.read()
print(grid[5])
