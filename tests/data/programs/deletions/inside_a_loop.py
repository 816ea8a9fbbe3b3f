import sys

import numpy as np


def main():
    for turn in range(3):
        raw = np.full(12 << 20, float(turn))
        level = raw.mean()
        model = np.full(12 << 20, level)
        sys.stdin.read()
        print(model.sum())
        del model


main()
