"""Orders and customers: read, enrich, join and sum up."""

import numpy as np
import pandas as pd

rows, random = 3_000_000, np.random.default_rng(0)
orders = pd.DataFrame({"customer": random.integers(0, 100_000, rows), "price": random.random(rows)})
orders["code"] = orders["customer"].astype(str)
orders[["a", "b", "c", "d"]] = random.random((rows, 4))
customers = pd.DataFrame({"customer": np.arange(100_000), "region": np.arange(100_000) % 50})
joined = orders.merge(customers, on="customer")
ranked = joined.sort_values("price")
totals = ranked.groupby("region")["price"].sum()
