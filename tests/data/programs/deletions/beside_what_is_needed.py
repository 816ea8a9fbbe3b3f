"""Only `spent` can go: a view, a closure, a handler and another function need the others."""

import sys

import numpy as np

shared = np.ones(5 << 20)


def summary():
    return shared.sum()


def main():
    viewed = np.ones(5 << 20)
    head = viewed[:10]
    captured = np.ones(5 << 20)
    fallback = np.ones(5 << 20)
    spent = np.ones(8 << 20)
    level = spent.sum()

    def later():
        return captured.sum()

    try:
        out = np.full(9 << 20, level)
        sys.stdin.read()
        raise ValueError
    except ValueError:
        print(fallback.sum(), head.sum(), later(), summary(), out[0])


main()
