"""A batch job with no leak, which needs too much memory at one moment."""

import time

import numpy as np


def load(mib):
    time.sleep(2)  # stands in for reading a file
    return np.ones(mib * 2**20 // 8)


def main():
    events = load(400)
    daily = events[::10].copy()
    prices = load(200)
    time.sleep(2)  # stands in for a long computation
    joined = np.concatenate([prices, prices, daily])
    time.sleep(2)  # stands in for writing the result
    print(joined.sum() + prices.sum())


main()
