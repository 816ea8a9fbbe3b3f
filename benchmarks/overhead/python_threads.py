"""Fixed-work benchmark for a free-threaded Python: python_objects.py in 8 threads at once."""

from concurrent.futures import ThreadPoolExecutor

from python_objects import one_round

with ThreadPoolExecutor(8) as pool:
    print(sum(pool.map(one_round, range(300))))
