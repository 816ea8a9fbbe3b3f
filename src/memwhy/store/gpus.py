"""Builds the model of each GPU from one recorder's records."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from memwhy.model.gauges import GpuUsage
from memwhy.model.gpu import UNSEEN, Gpu, Outsider
from memwhy.store import records
from memwhy.store.records import JOB


class GpuRecords:
    """Collects the records of GPUs, of who opened them, and of other jobs' processes on them."""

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
        """Yield each GPU of the host.

        `ids` maps process keys to the model's ids, `readings` fetches a subject's gauge, and
        `seconds` converts a record's time to the run's clock.
        """
        for record in self._devices.values():
            own = {id_: readings(key, record.process_gauge).used for key, id_ in ids.items()}
            opened = {id_: float(series.start_s[0]) for id_, series in own.items() if len(series)}
            for key, time_ms in self._openings[record.id].items():
                if key in ids:
                    opened[ids[key]] = min(seconds(time_ms), opened.get(ids[key], float("inf")))
            device = readings(JOB, record.gauge)
            # This counts the listed pids that match no process, or is -1 if the list was refused.
            unknown = device.unknown
            is_list_unclear = bool(unknown and (unknown.peak or (unknown.low < 0).mean() > 0.5))
            yield Gpu(
                *(host, record.uuid, record.name, record.label, record.total_bytes or None),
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
                    for pid, each in self._outsiders[record.id].items()
                ),
                is_list_unclear=is_list_unclear,
                shows_opening=record.shows_opening,
                hides_neighbours=record.hides_neighbours,
            )
