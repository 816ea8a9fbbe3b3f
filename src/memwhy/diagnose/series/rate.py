"""`Rate`: how fast a curve grows, since when, and how surely."""

from dataclasses import dataclass, replace
from enum import StrEnum

from memwhy.diagnose.series.floor import is_majority


class Shape(StrEnum):
    STEADY = "steady"
    SLOWING = "slowing"
    UNEVEN = "uneven"  # it is not level, and has no pace to go by


@dataclass(frozen=True, kw_only=True)
class Rate:
    """Growth that goes on to the end of the evidence, in the series' own units a second."""

    shape: Shape
    mid: float  # the best estimate of the rate
    error: float  # half the width of the 95% interval
    start_s: float  # the rate is taken from here on
    end_s: float
    onset_s: float  # since when it has gone on at about this pace
    late_share: float = 1  # if the growth slows, its rate in the second half over `mid`
    spacing_s: float = 0  # the window over which a minimum shows the floor
    steps: int | None = None  # set if it came in separate steps
    still_to_come: float | None = None  # the growth that remains, if it slows towards a ceiling
    idle_s: float = 0  # how long there has been no work since `end_s`

    @classmethod
    def uneven(cls, growth: float, start_s: float, end_s: float) -> "Rate":
        """Return the rate for growth with no steady pace, whose error is as large as itself."""
        mid = growth / (end_s - start_s)
        return cls(
            shape=Shape.UNEVEN, mid=mid, error=mid, start_s=start_s, end_s=end_s, onset_s=start_s
        )

    @property
    def is_steady(self) -> bool:
        return self.shape is Shape.STEADY

    @property
    def is_slowing(self) -> bool:
        return self.shape is Shape.SLOWING

    @property
    def pace(self) -> float:
        """The rate to extrapolate with, which is the recent one if the growth slows."""
        return self.mid * self.late_share

    @property
    def low(self) -> float:
        return max(0.0, self.pace - self.error)

    @property
    def high(self) -> float:
        return self.mid + self.error

    @property
    def growth(self) -> float:
        """The gain from `start_s` to `end_s`."""
        return self.mid * (self.end_s - self.start_s)

    @property
    def lasted_s(self) -> float:
        return self.end_s - self.onset_s

    @property
    def total_growth(self) -> float:
        """The gain since `onset_s`."""
        return self.mid * self.lasted_s

    def without_slight_slowing(self) -> "Rate":
        """Treat slowing growth as steady if it has kept over half its pace.

        This is for copy-on-write and for fragmentation. Both slow as they go on, but their only
        bound is a copy of the whole parent, or the whole heap.
        """
        is_slight = self.is_slowing and is_majority(self.late_share, 1)
        return replace(self, shape=Shape.STEADY, late_share=1) if is_slight else self

    def scaled(self, factor: float) -> "Rate":
        return replace(
            self,
            mid=self.mid * factor,
            error=self.error * factor,
            still_to_come=self.still_to_come and self.still_to_come * factor,
        )
