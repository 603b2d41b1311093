"""Holds the warnings that are shown with a leaderboard."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from algoperf.scoring.caveats import Caveat

Finding: TypeAlias = tuple[str, str]  # An entry, and a detail about it for a note.


@dataclass(frozen=True)
class Note:
    """One warning, with the trials, entries or folders that it is about as its details."""

    text: str
    details: tuple[str, ...] = ()
    caveat: Caveat | None = None  # The mark that this note puts on the scores, wherever they go.
    entries: frozenset[str] = frozenset()  # The entries that get the mark. Empty means the board.


class Notes(list[Note]):
    """The warnings about one leaderboard, in the order in which they are shown."""

    def add(self, text: str, caveat: Caveat | None = None) -> None:
        self.append(Note(text, caveat=caveat))

    def add_list(
        self,
        text: str,
        details: Iterable[str],
        caveat: Caveat | None = None,
        entries: Iterable[str] = (),
    ) -> None:
        """Adds a note with its details sorted and distinct, unless there are no details."""
        if sorted_details := tuple(sorted(set(details))):
            self.append(Note(text, sorted_details, caveat, frozenset(entries)))

    def add_findings(self, text: str, findings: Iterable[Finding], caveat: Caveat) -> None:
        """Adds a note that lists the findings and marks their entries, unless there are none."""
        pairs = list(findings)
        self.add_list(text, (detail for _, detail in pairs), caveat, (entry for entry, _ in pairs))

    def as_text(self, max_details: int | None = None, where_to_find_more: str = "") -> str:
        """Returns the notes as lines of text, with at most `max_details` details for each."""
        lines = []
        for note in self:
            details = note.details[:max_details]
            lines += [note.text, *(f"  - {detail}" for detail in details)]
            if hidden_count := len(note.details) - len(details):
                lines.append(f"  - and {hidden_count} more{where_to_find_more}")
        return "".join(f"{line}\n" for line in lines)
