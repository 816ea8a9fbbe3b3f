"""A batch job with no loop: each line runs once, and it exits 0. Sleeps stand for slow I/O."""

import time

import numpy as np
import pandas as pd

rng = np.random.default_rng(0)


def fetch(rows):
    time.sleep(2)
    return pd.DataFrame({"key": rng.integers(0, 50_000, rows), "value": rng.random(rows)})


orders = fetch(2_000_000)
refunds = fetch(2_000_000)
clicks = fetch(2_000_000)
views = fetch(2_000_000)
carts = fetch(2_000_000)
searches = fetch(2_000_000)
ratings = fetch(2_000_000)
returns = fetch(2_000_000)
tables = orders, refunds, clicks, views, carts, searches, ratings, returns
print(pd.concat([t.groupby("key").value.sum() for t in tables], axis=1).shape)
