"""The same kind of work in Polars, whose memory all comes from its own jemalloc."""

import polars as pl

rows = 6_000_000
orders = pl.select(id=pl.int_range(rows), customer=pl.int_range(rows).hash() % 100_000)
orders = orders.with_columns(code=pl.col("id").cast(pl.String), price=pl.col("id").sqrt())
customers = pl.select(customer=pl.int_range(100_000, dtype=pl.UInt64), region=pl.lit(7))
joined = orders.join(customers, on="customer")
ranked = joined.sort("customer")
totals = ranked.group_by("region").agg(pl.col("price").sum())
