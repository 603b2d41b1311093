"""Defines the sizes to which an eval crops its arrays, so that it computes less padding."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ladder:
    """Describes a descending series of sizes.

    Each size is the one before divided by `ratio`, and rounded down to a multiple of `multiple`.
    """

    ratio: float
    multiple: int

    def fit(self, needed: int, largest: int) -> int:
        """Returns the smallest size that holds `needed`, in the series that starts at `largest`."""
        smaller = int(largest / self.ratio / self.multiple) * self.multiple
        return self.fit(needed, smaller) if max(needed, 1) <= smaller < largest else largest


@dataclass(frozen=True, kw_only=True)
class Buckets:
    """Holds the sizes that are allowed for the number of sentences and for their length."""

    rows: Ladder
    lengths: Ladder


# Without a compiler a new shape costs nothing, so these sizes are close together.
EAGER = Buckets(rows=Ladder(1.25, 1), lengths=Ladder(1.25, 8))


def for_compilers(devices: int) -> Buckets:
    """Returns buckets with few sizes, because each combination of sizes is compiled anew."""
    return Buckets(rows=Ladder(4, devices * -(-16 // devices)), lengths=Ladder(2, 32))
