"""What was measured, and the ratios and verdicts that follow from it."""

import statistics
from dataclasses import dataclass, field

from unifops_bench.limits import Floor

NEAR_LIMIT = 0.8
"""The share of the machine's limit that meets any target."""

HEADLINE = ("numpy", "torch")
AT_THE_LIMIT = "met at the limit"


@dataclass(frozen=True)
class Entry:
    """One contender's figures. `turns` has the median seconds per call of each turn."""

    name: str
    framework: str
    ours: bool
    turns: list[float]
    peak_bytes: int | None
    saved_bytes: int | None = None
    """In training, what is kept for the backward pass."""

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)

    @property
    def spread(self) -> float | None:
        """Half the range of the turns, as a share of their median."""
        return (max(self.turns) - min(self.turns)) / 2 / self.seconds if len(self.turns) > 1 else None


@dataclass
class Result:
    """`left_out` gives reasons by contender. `errors` are unifops' own, and fail the run."""

    name: str
    shape: str
    threads: int
    target: float | None = None
    floor: Floor = Floor(0, "not measured")  # noqa: RUF009 (a tuple)
    entries: list[Entry] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    least_share: float | None = None

    @property
    def ours(self) -> list[Entry]:
        return [each for each in self.entries if each.ours]

    @property
    def peers(self) -> list[Entry]:
        """The fastest first."""
        return sorted((each for each in self.entries if not each.ours), key=lambda each: each.seconds)

    @property
    def judged(self) -> Entry | None:
        """The one that stands for unifops: the slower on NumPy and torch, or the first if neither ran."""
        entries = [each for each in self.ours if each.framework in HEADLINE] or self.ours[:1]
        return max(entries, key=lambda each: each.seconds, default=None)

    def rival(self, entry: Entry) -> Entry | None:
        """What a user of the entry's framework would call instead. NumPy has few ops, and any peer takes its arrays."""
        return next((each for each in self.peers if entry.framework in ("numpy", each.framework)), None)

    def ratio(self, entry: Entry | None) -> float | None:
        """To the fastest peer of all."""
        return self.peers[0].seconds / entry.seconds if entry and self.peers else None

    def own_ratio(self, entry: Entry) -> float | None:
        return rival.seconds / entry.seconds if (rival := self.rival(entry)) else None

    def share(self, entry: Entry | None) -> float | None:
        return self.floor.seconds / entry.seconds if entry and self.floor.seconds else None

    @property
    def verdict(self) -> str | None:
        ratio, share = self.ratio(self.judged), self.share(self.judged)
        if self.least_share is not None:
            return "not judged" if not share else AT_THE_LIMIT if share >= self.least_share else "missed"
        if self.target is None:
            return None
        if ratio and ratio >= self.target:
            return "met"
        if share and share >= NEAR_LIMIT:
            return AT_THE_LIMIT
        return "missed" if ratio else "not judged"
