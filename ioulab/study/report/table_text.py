"""A paper's table as Markdown and as CSV."""

import re

from tabulate import tabulate

from ioulab.study.report.paper_tables import MISSING, Cell, Column, PaperTable
from ioulab.system.tables import csv_text, printable, spreadsheet_text

ALIGNMENTS = {"text": "left", "tick": "center", "number": "right"}


def heading(column: Column) -> str:
    """Return a column's whole heading on one line."""
    return " ".join(filter(None, (column.group, column.title, column.unit and f"({column.unit})")))


def markdown(table: PaperTable) -> str:
    """Return the table and its caption as Markdown."""
    header = [_markdown_text(heading(column)) for column in table.columns]
    rows = list(
        zip(*([_markdown_cell(cell, column) for cell in column.cells] for column in table.columns), strict=True)
    )
    alignments = [ALIGNMENTS[column.kind] for column in table.columns]
    body = tabulate(rows, header, "pipe", colalign=alignments, disable_numparse=True)
    return f"{body}\n\n{_markdown_text(table.caption)} {_markdown_text(table.notes)}\n"


def _markdown_cell(cell: Cell, column: Column) -> str:
    if column.kind == "tick":
        return "✓" if cell.text else ""
    text = f"**{cell.text}**" if cell.verdict == "better" else _markdown_text(cell.text)
    return f"{text}{cell.mark} ± {cell.spread}" if cell.spread else text + cell.mark


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", printable(text))


def csv(table: PaperTable) -> str:
    """Return the table as CSV. A tick is a 1, and a standard deviation and a verdict have columns of their own."""
    columns = []
    for column in table.columns:
        title = spreadsheet_text(heading(column))
        columns.append([title, *(_csv_cell(cell, column) for cell in column.cells)])
        if any(cell.spread for cell in column.cells):
            columns.append([f"{title} sd", *(cell.spread for cell in column.cells)])
        if any(cell.verdict for cell in column.cells):
            columns.append(["Verdict", *(cell.verdict or "" for cell in column.cells)])
    return csv_text(zip(*columns, strict=True))


def _csv_cell(cell: Cell, column: Column) -> str:
    if column.kind == "tick":
        return cell.text or "0"
    return "" if cell.text == MISSING else spreadsheet_text(cell.text)
