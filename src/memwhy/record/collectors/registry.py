"""The collectors that every recorder runs, in this order. A new one is one line here."""

from memwhy.record.collectors.collector import Collector
from memwhy.record.collectors.gpus import Gpus
from memwhy.record.collectors.runtimes import Runtimes

COLLECTORS: tuple[type[Collector], ...] = (Runtimes, Gpus)
