"""Tables for the terminal, and cells for spreadsheets."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Sequence


def format_table(rows: Sequence[Sequence[object]], text_columns: int = 1) -> str:
    """Lay out a table whose first row is the header. The first `text_columns` align left, and the others right.

    Floats are shown with three decimals, and None as a dash.
    """
    from tabulate import tabulate  # slow to import, and --help needs no table

    cells = [[_cell(value) for value in row] for row in rows]
    # The header goes in as a row, because tabulate would make each header's column two spaces wider.
    return tabulate(cells, tablefmt="plain", colalign=alignments(rows, text_columns), disable_numparse=True)


def alignments(rows: Sequence[Sequence[object]], text_columns: int) -> list[str]:
    """Return 'left' for each of the first `text_columns` columns, and 'right' for each of the others."""
    return ["left" if column < text_columns else "right" for column in range(len(rows[0]))]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "-" if value is None else printable(str(value))


def printable(text: str) -> str:
    """Replace the control characters, which would move a terminal's cursor, with spaces."""
    return "".join(" " if unicodedata.category(character) == "Cc" else character for character in text)


def spreadsheet_text(text: str) -> str:
    """Return the text as a CSV cell that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Return the rows as the text of a CSV file."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def counted(count: int, noun: str, plural: str = "") -> str:
    """Return '1 image' or '2,000 images'. Give `plural` for a noun that does not just add an s."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def listed(names: Sequence[str]) -> str:
    """Join the names as in 'a, b and c'."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def signed(value: float) -> str:
    """Format a difference with its sign. A tiny one gets more digits, because a verdict may rest on it."""
    if value == 0:
        return "0.000"
    if round(value, 3):
        return f"{value:+.3f}"
    if round(value, 4):
        return f"{value:+.4f}"
    return f"{value:+.0e}"


def span(low: float | None, high: float | None) -> str:
    """Format an interval of differences, or return a dash if there is none."""
    return "-" if low is None or high is None else f"{signed(low)} to {signed(high)}"
