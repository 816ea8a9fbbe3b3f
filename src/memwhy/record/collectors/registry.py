"""The collectors that `memwhy run` and `memwhy watch` use, in the order in which they are called.

A new collector is one line here. One that `memwhy ps` needs also goes in `PS_COLLECTORS`, in
service/attached.py.
"""

from memwhy.record.collectors.ages import Ages
from memwhy.record.collectors.collector import Collector
from memwhy.record.collectors.dask import DaskWorkers
from memwhy.record.collectors.free_heap import FreeHeap
from memwhy.record.collectors.gpus import Gpus
from memwhy.record.collectors.holders import Holders
from memwhy.record.collectors.news import News
from memwhy.record.collectors.peaks import Peaks
from memwhy.record.collectors.positions import CodePositions
from memwhy.record.collectors.readiness import Readiness
from memwhy.record.collectors.runtime_gauges import Runtimes
from memwhy.record.collectors.sandboxes import Sandboxes
from memwhy.record.collectors.snapshots import Snapshots
from memwhy.record.collectors.statics import Statics
from memwhy.record.collectors.tensors import Tensors

COLLECTORS: tuple[type[Collector], ...] = (
    Runtimes,
    DaskWorkers,
    Statics,
    Peaks,
    Sandboxes,
    Readiness,
    Gpus,
    Tensors,
    FreeHeap,
    Ages,
    CodePositions,
    Snapshots,
    Holders,
    News,
)
