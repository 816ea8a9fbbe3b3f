"""Finds which of a process's traced lines grow by more than sampling error, and which run once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping

import numpy as np

from memwhy.diagnose.accounting.attribution import Stretch, lines_of, site_gains
from memwhy.diagnose.accounting.cuda import CudaShare
from memwhy.diagnose.accounting.ledger import TRACED, Kind, between_readings, ledger_of
from memwhy.diagnose.accounting.lines import (
    NOISE_BYTES,
    is_programs_buffer,
    of_every_age,
    sample_interval_bytes,
    start_up_sites,
    with_folds,
)
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.floor import MIN_STEPS, is_majority
from memwhy.diagnose.series.rate import Rate
from memwhy.diagnose.series.trend import WINDOWS
from memwhy.model.recording import Process
from memwhy.model.sites import Site

# A gain is real if it is this many standard errors.
SIGNIFICANT_ERRORS = 3
# Blocks that are this many sampling intervals long are all sampled, so their total has no error.
EXACT_INTERVALS = 4
# Only this many lines, those that rose most, are tested for growth that RSS does not show.
MAX_LINES_TRIED = 4
# Only the lines that gained throughout are named, if they have this share of all the gain.
THROUGHOUT_SHARE = 0.75
# A buffer is a reserve if it had this share of its size while under that share of it was touched.
# One that grows by doubling is half touched as soon as it is made.
RESERVE_MADE_SHARE, RESERVE_TOUCHED_SHARE = 0.9, 0.4


def _is_reserve(process: Process, column: int) -> bool:
    """Whether a site's buffers were allocated at once, and are being touched little by little."""
    resident, reserved = process.sites.low[:, column], process.sites.reserved[:, column]
    if (reserved - resident).max() <= NOISE_BYTES:
        return False
    when_made = resident[np.argmax(reserved >= RESERVE_MADE_SHARE * reserved.max())]
    is_gradual = when_made < RESERVE_TOUCHED_SHARE * resident.max()
    return bool(is_gradual) and is_programs_buffer(process.sites.sites[column])


def _path_of(site: Site) -> Hashable:
    """Return a key that is equal for stacks that reach a line by the same calls.

    Native code with no line of the user's is keyed by its whole stack.
    """
    return site.call_path if site.caller or site.is_python else site.stack, site.is_folded


class TracedLines:
    """The traced sites of one process's heap, or of its memory on one GPU.

    Reserves, which are buffers that are touched gradually, are kept apart from the other sites.
    """

    def __init__(self, process: Process, on_device: tuple[CudaShare, str] | None = None) -> None:
        """`on_device` is the process's use of a GPU, and which kind of its sites to take."""
        self._process, self.reserves = process, []
        if on_device:
            self._shares, self._columns = process.device_sites, on_device[0].columns(on_device[1])
        else:
            traced = ledger_of(process).site_columns.get(TRACED, [])
            self.reserves = [column for column in traced if _is_reserve(process, column)]
            self._shares, self._columns = (
                process.sites,
                [x for x in traced if x not in self.reserves],
            )
        self._interval_bytes = sample_interval_bytes(process, bool(on_device))
        self._of_every_age = of_every_age(process)

    def untouched_bytes(self, time_s: float) -> dict[int, float]:
        """Return the bytes yet to be touched at that time, by column, for each reserve with any."""
        shares, row = self._shares, self._shares.index_at(time_s)
        sizes = {c: float(shares.reserved[row, c] - shares.low[row, c]) for c in self.reserves}
        return {column: size for column, size in sizes.items() if size >= NOISE_BYTES}

    def _error_bytes(self, columns: list[int], level_bytes: float) -> float:
        """Return the standard error of the difference between two samplings of a line."""
        smallest = min(self._shares.sites[column].block_bytes or 0 for column in columns)
        is_exact = smallest > EXACT_INTERVALS * self._interval_bytes
        return 0 if is_exact else float(np.sqrt(2 * level_bytes * self._interval_bytes))

    def _beyond_chance(self, sites: Mapping[Site, float], rate: Rate) -> dict[Site, float]:
        """Keep the lines whose gain is beyond sampling error.

        The samples of a full cache come and go, so its estimated total wanders.
        """
        shares, kept = self._shares, dict[Site, float]()
        for columns in lines_of(shares, self._columns).values():
            if own := {s: sites[s] for s in (shares.sites[c] for c in columns) if s in sites}:
                sizes = shares.series(columns).between(rate.start_s, rate.end_s).low
                wandering = np.sqrt(2 * np.sum(np.diff(sizes).clip(max=0) ** 2))
                error = min(wandering, self._error_bytes(columns, min(sizes, default=0)))
                if sum(own.values()) > SIGNIFICANT_ERRORS * error:
                    kept |= own
        return kept

    def gained(self, rate: Rate) -> dict[Site, float]:
        """Return bytes gained by site: on lines that gained throughout or, if too few, on any."""
        gains = site_gains(self._shares, self._columns, Stretch.of(rate))
        enough = THROUGHOUT_SHARE * min(rate.growth, sum(gains.all_sites.values()))
        sufficient = (each for each in (gains.firm, gains.sites) if sum(each.values()) >= enough)
        return self._beyond_chance(next(sufficient, gains.all_sites), rate)

    def _paths(self, sites: Iterable[Site]) -> Iterable[list[int]]:
        """Group the columns of these sites by `_path_of`."""
        paths, wanted = defaultdict(list), set(sites)
        for column in (each for each in self._columns if self._shares.sites[each] in wanted):
            paths[_path_of(self._shares.sites[column])].append(column)
        return paths.values()

    def _stages(self, sites: Iterable[Site], rate: Rate) -> Iterator[Site]:
        """Yield the sites that were one-off stages of the growth.

        A call path is one if no loop leads to it, unless it gains all through the growth. It also
        is if its gain came in a leap or two, where there were enough readings to show more.
        """
        stretch = Stretch.of(rate)
        for columns in self._paths(sites):
            own, series = [self._shares.sites[c] for c in columns], self._shares.series(columns)
            leaps = np.diff(series.between(rate.onset_s, rate.end_s).low).clip(min=0)
            is_seen = len(leaps) > MIN_STEPS**2 and leaps.sum() > NOISE_BYTES
            # A stack also leaps when it becomes large enough to be listed by itself.
            is_seen &= self._of_every_age.isdisjoint(own)
            is_sudden = is_seen and leaps.sum() ** 2 < (MIN_STEPS - 1 / 2) * (leaps @ leaps)
            is_passing = own[0].is_straight_line and not stretch.steady_gain(series)
            if is_sudden or is_passing:
                yield from own

    def run_once(self, sites: Iterable[Site], rate: Rate) -> set[Site]:
        """Return the sites that run only once: imports, compilation, and a script's stages."""
        stages = with_folds(self._shares, set(self._stages(sites, rate)))
        return start_up_sites(self._shares) | stages

    def recurs(self, sites: Mapping[Site, float], rate: Rate) -> bool:
        """Whether most of the gain is from call paths that gain both early and late.

        A folded native site cannot show that, as different stacks pass through it over time.
        """
        old = self._of_every_age & sites.keys()
        whole = (site for site in sites.keys() - old if site.is_python or not site.is_folded)
        stretch = Stretch.of(rate)
        steady = (stretch.steady_gain(self._shares.series(each)) for each in self._paths(whole))
        return is_majority(sum(steady) + sum(sites[site] for site in old), sum(sites.values()))

    def _steady_rate(self, columns: list[int], work: Work) -> Rate | None:
        series = self._shares.series(columns)
        error = self._error_bytes(columns, float(np.median(series.low[-MIN_STEPS:])))
        rate = estimate(series, work, max(NOISE_BYTES, SIGNIFICANT_ERRORS * error))
        return rate if rate and rate.is_steady and (rate.steps or rate.low) else None

    def _has_room(self, rate: Rate) -> bool:
        """Whether the process's pages could hold a traced gain. If not, its frees were missed."""
        process, ledger = self._process, ledger_of(self._process)
        during = process.private.between(rate.start_s, rate.end_s)
        ends_s = np.array([rate.start_s, rate.end_s])
        table = ledger.at(ends_s)
        slack = sum(s[0] for p, s in table.items() if p.kind in (Kind.FREE_HEAP, Kind.UNEXPLAINED))
        # A fork may be replacing blocks that it inherited, which have no samples.
        room_bytes = (0 if process.is_fork else slack) + during.peak - min(during.low, default=0)
        excess_bytes = between_readings(ledger.claims[TRACED], ends_s)[1] - during.peak
        return is_majority(room_bytes, rate.growth) and not is_majority(excess_bytes, rate.growth)

    def hidden(self, work: Work) -> tuple[Rate, Mapping[Site, float]] | None:
        """Find lines that grow steadily while something larger hides that in the process's size.

        Returns their combined rate and their gains by site, or None.
        """
        shares = self._shares
        if not (shares and self._columns):
            return None
        early_s = shares.start_s[-1] - WINDOWS[0] * float(np.ptp(shares.start_s))
        lines = [columns for line, columns in lines_of(shares, self._columns).items() if line]
        rises = [(series := shares.series(each)).peak - series.at(early_s) for each in lines]
        columns = [
            column
            for index in np.argsort(rises)[::-1][:MAX_LINES_TRIED]
            if rises[index] >= NOISE_BYTES and self._steady_rate(lines[index], work)
            for column in lines[index]
        ]
        rate = self._steady_rate(columns, work) if columns else None
        if not (rate and self._has_room(rate)):
            return None
        stretch = Stretch.of(rate)
        if is_majority(site_gains(shares, self._columns, stretch).drained, rate.growth):
            return None  # the memory only moved from one line to another
        return rate, site_gains(shares, columns, stretch).all_sites
