"""Defines `Rows`, a list of mappings that pandas can take and Jupyter shows as a table."""

import html
from collections.abc import Mapping
from typing import Any, TypeVar

RowT = TypeVar("RowT", bound=Mapping[str, Any])

_ROWS_SHOWN = 60


class Rows(list[RowT]):
    """Is a list with one mapping for each row of a table. `pandas.DataFrame(rows)` converts it."""

    def _repr_html_(self) -> str:
        """Returns the first rows as an HTML table. Jupyter calls this to display the list."""
        rows = self[:_ROWS_SHOWN]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        lines = ["".join(f"<th>{html.escape(column)}</th>" for column in columns)]
        lines += ["".join(f"<td>{_cell(row.get(c))}</td>" for c in columns) for row in rows]
        table = "".join(f"<tr>{line}</tr>" for line in lines)
        rest = f"<p>{len(self) - len(rows):,} more rows are not shown.</p>"
        return f"<table>{table}</table>{rest if len(self) > len(rows) else ''}"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return "" if value is None else html.escape(str(value))
