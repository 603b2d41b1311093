"""The sizes to which an eval crops its arrays."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ladder:
    """Each size is `ratio` times smaller than the last, rounded down to a `multiple`."""

    ratio: float
    multiple: int

    def fit(self, needed: int, largest: int) -> int:
        smaller = int(largest / self.ratio / self.multiple) * self.multiple
        return self.fit(needed, smaller) if max(needed, 1) <= smaller < largest else largest


@dataclass(frozen=True, kw_only=True)
class Buckets:
    rows: Ladder
    lengths: Ladder


EAGER = Buckets(rows=Ladder(1.25, 1), lengths=Ladder(1.25, 8))


def for_compilers(devices: int) -> Buckets:
    """Few sizes, since each combination of them is a program."""
    return Buckets(rows=Ladder(4, devices * -(-16 // devices)), lengths=Ladder(2, 32))
