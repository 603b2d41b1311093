"""What a reader of the scores must be told."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    text: str
    details: tuple[str, ...] = ()


class Notes(list[Note]):
    def add(self, text: str) -> None:
        self.append(Note(text))

    def add_list(self, text: str, details: Iterable[str]) -> None:
        """Says nothing if there are no details."""
        if listed := tuple(sorted(set(details))):
            self.append(Note(text, listed))

    def as_text(self, max_details: int | None = None, where_to_find_more: str = "") -> str:
        lines = []
        for note in self:
            shown = note.details[:max_details]
            lines += [note.text, *(f"  - {detail}" for detail in shown)]
            if hidden := len(note.details) - len(shown):
                lines.append(f"  - and {hidden} more{where_to_find_more}")
        return "".join(f"{line}\n" for line in lines)
