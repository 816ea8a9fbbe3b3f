"""How fast a curve grows, since when, and how surely."""

from dataclasses import dataclass, replace
from enum import StrEnum

from memwhy.diagnose.series.floor import is_majority


class Shape(StrEnum):
    STEADY = "steady"
    SLOWING = "slowing"
    UNEVEN = "uneven"  # it is not level, and has no pace to go by


@dataclass(frozen=True, kw_only=True)
class Rate:
    """Growth that goes on to the end of the evidence. Units are those of the series."""

    shape: Shape
    mid: float
    error: float  # half the width of the 95% interval
    start_s: float  # the rate is taken from here on
    end_s: float
    onset_s: float  # since when it has gone on at about this pace
    late_share: float = 1  # of `mid`, that is left in the second half of growth that slows
    spacing_s: float = 0  # how long one must watch to see the floor
    steps: int | None = None  # set if it came in separate steps
    still_to_come: float | None = None  # set if it slows so fast that it has a ceiling
    idle_s: float = 0  # how long there has been no work since `end_s`

    @classmethod
    def uneven(cls, growth: float, start_s: float, end_s: float) -> "Rate":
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
        """The rate to look ahead with."""
        return self.mid * self.late_share

    @property
    def low(self) -> float:
        return max(0.0, self.pace - self.error)

    @property
    def high(self) -> float:
        return self.mid + self.error

    @property
    def growth(self) -> float:
        return self.mid * (self.end_s - self.start_s)

    @property
    def lasted_s(self) -> float:
        return self.end_s - self.onset_s

    @property
    def total_growth(self) -> float:
        return self.mid * self.lasted_s

    def without_slight_slowing(self) -> "Rate":
        """For growth that only a whole copy or heap bounds, which still counts at half its pace."""
        is_slight = self.is_slowing and is_majority(self.late_share, 1)
        return replace(self, shape=Shape.STEADY, late_share=1) if is_slight else self

    def scaled(self, factor: float) -> "Rate":
        return replace(
            self,
            mid=self.mid * factor,
            error=self.error * factor,
            still_to_come=self.still_to_come and self.still_to_come * factor,
        )
