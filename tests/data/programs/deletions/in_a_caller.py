import sys

import numpy as np


def train(level):
    weights = np.full(14 << 20, level)
    sys.stdin.read()
    return weights.sum()


def main():
    samples = np.arange(12 << 20, dtype=float)
    level = float(np.sum(samples))
    print(train(level))


main()
