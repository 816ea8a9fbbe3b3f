"""A Ray driver that takes both GPUs as TensorFlow does, and an actor that is left 494 MiB."""

import ctypes
import sys
import time

import ray
from stand_in_gpu import hold


@ray.remote
class ClientAppActor:
    def fit(self):
        hold(494)
        time.sleep(3)


ctypes.CDLL(sys.argv[1])
for gpu in (0, 1):
    hold(31141, gpu)
ray.init(num_cpus=1, include_dashboard=False)
ray.get(ClientAppActor.remote().fit.remote())
