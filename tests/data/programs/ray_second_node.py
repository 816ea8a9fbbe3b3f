"""Joins a Ray cluster as a node, until SIGTERM. Usage: ray_second_node.py ADDRESS

`ray start --address` refuses to run unless Ray may look for a route to the outside.
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

settings = RayParams(
    gcs_address=sys.argv[1],
    node_ip_address="127.0.0.1",
    num_cpus=1,
    resources={"far": 1},
    object_store_memory=100_000_000,
)
node = Node(settings, head=False)
signal.pause()
