"""The collectors that every recorder runs, in this order. A new one is one line here."""

from memwhy.record.collectors.collector import Collector
from memwhy.record.collectors.gpus import Gpus
from memwhy.record.collectors.peaks import Peaks
from memwhy.record.collectors.runtimes import Runtimes
from memwhy.record.collectors.sandboxes import Sandboxes

COLLECTORS: tuple[type[Collector], ...] = (Runtimes, Peaks, Sandboxes, Gpus)
