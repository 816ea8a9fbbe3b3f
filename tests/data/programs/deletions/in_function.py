import sys

import numpy as np


def main():
    raw = np.ones(12 << 20)
    means = raw.reshape(-1, 8).mean(axis=1)
    wide = np.tile(means, 10)
    sys.stdin.read()
    return wide.sum() + means.sum()


print(main())
