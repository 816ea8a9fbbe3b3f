"""An actor on the cluster's second node keeps what it makes. Usage: ray_far_actor.py ADDRESS"""

import sys
import time

import ray


@ray.remote(resources={"far": 1})
class Hoarder:
    def __init__(self):
        self.kept = []

    def step(self):
        self.kept.append(b"x" * 500_000)


ray.init(sys.argv[1])
hoarder = Hoarder.remote()
for _ in range(800):
    ray.get(hoarder.step.remote())
    time.sleep(0.05)
