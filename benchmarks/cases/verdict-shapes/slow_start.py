"""Imports take most of the run, as they do from a network disk or on a busy host."""

import importlib
import sys
import time

from pace import ticks

MODULES = [
    "numpy",
    "scipy.linalg",
    "scipy.sparse",
    "scipy.special",
    "scipy.fft",
    "scipy.spatial",
    "scipy.optimize",
    "scipy.integrate",
    "scipy.stats",
    "scipy.signal",
    "pandas",
    "pandas.plotting",
    "sklearn.base",
    "sklearn.metrics",
    "sklearn.linear_model",
    "sklearn.ensemble",
]

for name in MODULES:
    importlib.import_module(name)
    time.sleep(0.9)
for _ in ticks(20):
    sys.modules["numpy"].ones(1000).sum()
