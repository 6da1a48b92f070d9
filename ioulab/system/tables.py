"""Tables for the terminal, and cells for spreadsheets."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Sequence


def format_table(rows: Sequence[Sequence[object]], text_columns: int = 1) -> str:
    """The first row is the header. Floats get three places and None a dash; all but the first columns align right."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def pad(column: int, text: str) -> str:
        gap = " " * (widths[column] - _width(text))
        return text + gap if column < text_columns else gap + text

    return "\n".join("  ".join(pad(*numbered) for numbered in enumerate(row)).rstrip() for row in cells)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "-" if value is None else printable(str(value))


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def printable(text: str) -> str:
    """Without the control characters that would move a terminal's cursor."""
    return "".join(" " if unicodedata.category(character) == "Cc" else character for character in text)


def spreadsheet_text(text: str) -> str:
    """A CSV cell that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def signed(value: float) -> str:
    """One that rounds to nothing keeps its sign, on which a verdict may rest."""
    return format(value, "+.3f" if round(value, 3) else "+.4f" if round(value, 4) else "+.0e") if value else "0.000"


def span(low: float | None, high: float | None) -> str:
    return "-" if low is None or high is None else f"{signed(low)} to {signed(high)}"
