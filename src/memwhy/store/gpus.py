"""Builds the model of each GPU from one recorder's records."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from memwhy.model.gauges import GpuUsage
from memwhy.model.gpu import UNSEEN, Gpu, Outsider
from memwhy.store import records
from memwhy.store.records import JOB


class GpuRecords:
    def __init__(self) -> None:
        self._devices: dict[int, records.GpuRecord] = {}
        self._openings: dict[int, dict[int, int]] = defaultdict(dict)
        self._outsiders: dict[int, dict[int, list[records.GpuOutsiderRecord]]] = defaultdict(dict)

    def add(
        self, record: records.GpuRecord | records.GpuOpenedRecord | records.GpuOutsiderRecord
    ) -> None:
        match record:
            case records.GpuRecord():
                self._devices[record.id] = record
            case records.GpuOpenedRecord():
                self._openings[record.gpu].setdefault(record.key, record.time_ms)
            case records.GpuOutsiderRecord():
                self._outsiders[record.gpu].setdefault(record.pid, []).append(record)

    def gpus(
        self,
        host: str,
        ids: Mapping[int, str],
        readings: Callable[[int, str], GpuUsage],
        seconds: Callable[[int], float],
    ) -> Iterator[Gpu]:
        for known in self._devices.values():
            own = {id_: readings(key, known.process_gauge).used for key, id_ in ids.items()}
            opened = {id_: float(series.start_s[0]) for id_, series in own.items() if len(series)}
            for key, time_ms in self._openings[known.id].items():
                if key in ids:
                    opened[ids[key]] = min(seconds(time_ms), opened.get(ids[key], float("inf")))
            device = readings(JOB, known.gauge)
            unknown = device.unknown
            yield Gpu(
                *(host, known.uuid, known.name, known.label, known.total_bytes or None),
                used=device.used.known(),
                free=device.free.known(),
                outside=device.outside,
                held={
                    id_: s.known()
                    for id_, s in own.items()
                    if len(s) and (s.peak or s.low.min() == 0)
                },
                opened=opened,
                outsiders=tuple(
                    Outsider(
                        pid or None,
                        each[-1].name or UNSEEN,
                        each[-1].size_bytes,
                        seconds(each[0].time_ms),
                    )
                    for pid, each in self._outsiders[known.id].items()
                ),
                is_list_unclear=bool(unknown.peak or (unknown.low < 0).mean() > 0.5)
                if len(unknown)
                else False,
                shows_opening=known.shows_opening,
                hides_neighbours=known.hides_neighbours,
            )
