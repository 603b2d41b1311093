"""Holds the warnings that are shown with a leaderboard."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    """One warning, with the trials, entries or folders that it is about as its details."""

    text: str
    details: tuple[str, ...] = ()


class Notes(list[Note]):
    """The warnings about one leaderboard, in the order in which they are shown."""

    def add(self, text: str) -> None:
        self.append(Note(text))

    def add_list(self, text: str, details: Iterable[str]) -> None:
        """Adds a note with its details sorted and distinct, unless there are no details."""
        if sorted_details := tuple(sorted(set(details))):
            self.append(Note(text, sorted_details))

    def as_text(self, max_details: int | None = None, where_to_find_more: str = "") -> str:
        """Returns the notes as lines of text, with at most `max_details` details for each."""
        lines = []
        for note in self:
            details = note.details[:max_details]
            lines += [note.text, *(f"  - {detail}" for detail in details)]
            if hidden_count := len(note.details) - len(details):
                lines.append(f"  - and {hidden_count} more{where_to_find_more}")
        return "".join(f"{line}\n" for line in lines)
