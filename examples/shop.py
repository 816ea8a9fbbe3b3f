"""A service with a slow leak beside a cache that is filling. It runs until it is stopped."""

import functools
import itertools
import time

REQUESTS_PER_SECOND = 10
AUDIT = []


@functools.lru_cache(maxsize=2000)
def render(product):
    return f"<li>product {product:06}</li>" * 1000


def handle(product):
    page = render(product)
    AUDIT.append(page[:2000])
    return page


for product in itertools.count():
    handle(product)
    time.sleep(1 / REQUESTS_PER_SECOND)
