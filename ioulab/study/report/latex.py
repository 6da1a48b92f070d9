"""A paper's table as LaTeX. It is never scaled: what is too wide for a page goes on below."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from ioulab.study.report.latex_text import latex_text, needs_unicode_engine, width_in_ems
from ioulab.study.report.paper_tables import Cell, Column, PaperTable

# Widths are in points, for 8-point type.
EM = 8
NARROW_PAGE = 345  # the text of a one-column article, or of Springer's LNCS
WIDE_PAGE = 469  # that of a two-column article; IEEE's is wider
TIGHT_PADDING = 2  # on each side of a cell
USUAL_PADDING = 6
LONGEST_TEXT = 80  # beyond which a name wraps
LONGEST_GROUP = 60
LONGEST_TICK_TITLE = 48
LINE_HEIGHT = 10
SPREAD_SIZE = 7 / 8
ROWS_PER_FLOAT = 42
HEADER_ROWS = 4  # the height of a header with its rules and the gap above it
FLOATS_IN_QUEUE = 10  # LaTeX fails with too many
ALIGNMENTS = {"text": "l", "tick": "c", "number": "r"}
TABULAR = r"\begin{tabular}"
PACKAGES = r"% Needs \usepackage{amssymb,booktabs,graphicx}"


def latex_table(table: PaperTable, label: str) -> str:
    """Return the table as one float or several. A starred float spans a page of one column or of two."""
    narrow = _floats(table, label, NARROW_PAGE)
    wide = _floats(table, label, WIDE_PAGE)
    if wide.count(TABULAR) == narrow.count(TABULAR):
        return with_preamble_note(narrow, PACKAGES)
    choice = [rf"\ifdim\textwidth>{WIDE_PAGE - 1}pt", wide, r"\else % the same for a narrow page", narrow, r"\fi"]
    return with_preamble_note("\n".join(choice), PACKAGES)


def _floats(table: PaperTable, label: str, page_width: int) -> str:
    """Lay the table out for a page whose text has at least that width."""
    lead = [column for column in table.columns if column.kind != "number"]
    turns_ticks = _width(table.columns, turns_ticks=False) > page_width
    room = page_width - _width(lead, turns_ticks) - 2 * TIGHT_PADDING
    blocks = [[*lead, *numbers] for numbers in _in_blocks(table.columns[len(lead) :], room)]
    roomy_width = max(_width(block, turns_ticks=False, padding=USUAL_PADDING) for block in blocks)
    upright_width = max(_width(block, turns_ticks=False) for block in blocks)
    caption = rf"\caption{{{latex_text(table.caption)}}}\label{{tab:{re.sub('[^A-Za-z0-9]', '-', label)}}}"
    rows_of_notes = math.ceil(EM * width_in_ems(table.notes) / page_width)
    lines = []
    for index, tabulars in enumerate(_in_floats(blocks, turns_ticks, ROWS_PER_FLOAT - rows_of_notes)):
        if index and index % FLOATS_IN_QUEUE == 0:
            lines.append(r"\clearpage")
        lines += [r"\begin{table*}", r"\centering"]
        lines.append(caption if index == 0 else r"\textit{Continued}\par")
        lines += [r"\smallskip", r"\footnotesize"]
        if roomy_width > page_width:
            lines.append(rf"\ifdim\linewidth<{roomy_width:.0f}pt \setlength{{\tabcolsep}}{{{TIGHT_PADDING}pt}}\fi")
        if turns_ticks and any(column.kind == "tick" for column in lead):
            lines.append(rf"\def\turned#1{{\ifdim\linewidth<{upright_width:.0f}pt \rotatebox{{90}}{{#1}}\else#1\fi}}")
        lines.append("\n\\par\\medskip\n".join(tabulars))
        if index == 0 and table.notes:
            lines.append(rf"\par\smallskip\parbox{{\linewidth}}{{\scriptsize {latex_text(table.notes)}}}")
        lines.append(r"\end{table*}")
    return "\n".join(lines)


def with_preamble_note(latex: str, *notes: str) -> str:
    """Return a file's text, after comments on what the document needs to compile it."""
    if needs_unicode_engine(latex):
        notes = (*notes, "% Some names need XeLaTeX or LuaLaTeX, with a font that has their letters.")
    elif not latex.isascii():
        notes = (*notes, r"% Some accents need \usepackage[T1]{fontenc}")
    return "\n".join([*notes, latex]) + "\n"


def _in_blocks(numbers: Sequence[Column], room: float) -> list[list[Column]]:
    """Divide the columns of numbers so that each block fits that room. A group stays together."""
    blocks: list[list[Column]] = [[]]
    for group in _groups(numbers):
        if blocks[-1] and _width([*blocks[-1], *group], turns_ticks=False) > room:
            blocks.append([])
        blocks[-1] += group
    return blocks


def _groups(columns: Sequence[Column]) -> list[list[Column]]:
    """Return the neighbours that share a heading together, and each other column alone."""
    groups: list[list[Column]] = []
    for heading, neighbours in groupby(columns, lambda column: column.group):
        members = list(neighbours)
        groups += [members] if heading else [[column] for column in members]
    return groups


def _in_floats(blocks: Sequence[Sequence[Column]], turns_ticks: bool, most_height: int) -> Iterator[list[str]]:
    """Yield the tabulars of each float, whose height in rows has to fit a page."""
    tabulars: list[str] = []
    height = 0
    for block in blocks:
        rows = list(zip(*([_cell(cell, column) for cell in column.cells] for column in block), strict=True))
        longest = max(EM * width_in_ems(cell.text) for column in block for cell in column.cells)
        lines_per_row = 1 + int(longest // LONGEST_TEXT)
        most_rows = max((most_height - HEADER_ROWS) // lines_per_row, 1)
        for start in range(0, len(rows), most_rows):
            part = rows[start : start + most_rows]
            own_height = HEADER_ROWS + lines_per_row * len(part)
            if tabulars and height + own_height > most_height:
                yield tabulars
                tabulars = []
                height = 0
            tabulars.append(_tabular(block, part, turns_ticks))
            height += own_height
    yield tabulars


def _tabular(columns: Sequence[Column], rows: Sequence[Sequence[str]], turns_ticks: bool) -> str:
    alignments = "".join(ALIGNMENTS[column.kind] for column in columns)
    header = [_heading(column, turns_ticks) for column in columns]
    lines = [rf"{TABULAR}{{@{{}}{alignments}@{{}}}}", r"\toprule", *_group_lines(columns), _row(header)]
    return "\n".join([*lines, r"\midrule", *map(_row, rows), r"\bottomrule", r"\end{tabular}"])


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _group_lines(columns: Sequence[Column]) -> list[str]:
    """Return the row of the groups' headings and the rules under them, if there are groups."""
    cells = []
    rules = []
    last = 0
    for group in _groups(columns):
        first = last + 1
        last += len(group)
        heading = _wrapped(group[0].group, LONGEST_GROUP, "b", r"\centering")
        cells.append(rf"\multicolumn{{{len(group)}}}{{c}}{{{heading}}}" if heading else "")
        if heading:
            rules.append(rf"\cmidrule(l){{{first}-{last}}}")
    return [_row(cells), " ".join(rules)] if rules else []


def _heading(column: Column, turns_ticks: bool) -> str:
    if column.kind == "tick":
        title = _wrapped(column.title, LONGEST_TICK_TITLE, "b", r"\centering")
        return rf"\turned{{{title}}}" if turns_ticks else title
    title = _wrapped(column.title, LONGEST_TEXT, "b", r"\raggedright")
    return rf"\shortstack[r]{{{title}\\({latex_text(column.unit)})}}" if column.unit else title


def _cell(cell: Cell, column: Column) -> str:
    if column.kind == "tick":
        return r"\checkmark" if cell.text else ""
    if column.kind == "text":
        return _wrapped(cell.text, LONGEST_TEXT, "t", r"\raggedright")
    number = rf"\textbf{{{cell.text}}}" if cell.verdict == "better" else cell.text
    mark = rf"\textsuperscript{{{latex_text(cell.mark)}}}" if cell.mark else ""
    spread = rf"{{\scriptsize$\pm${cell.spread}}}" if cell.spread else ""
    return mark + number + spread  # in front, a mark leaves the digits aligned


def _wrapped(text: str, width: int, anchor: str, alignment: str) -> str:
    """Return the text, in a box of that width if it is longer. A long word may then break every few letters."""
    if EM * width_in_ems(text) <= width:
        return latex_text(text)
    words = [r"\allowbreak{}".join(map(latex_text, _pieces(word, width))) for word in text.split()]
    return rf"\parbox[{anchor}]{{{width}pt}}{{{alignment} {' '.join(words)}\strut}}"


def _pieces(word: str, width: int) -> list[str]:
    return [word] if EM * width_in_ems(word) <= width else re.findall(r"[^_/=-]{1,6}[_/=-]?|.", word)


def _width(columns: Sequence[Column], turns_ticks: bool, padding: int = TIGHT_PADDING) -> float:
    """Estimate the width of a tabular of those columns."""
    total = 2.0 * padding * (len(columns) - 1)
    for group in _groups(columns):
        heading = min(EM * width_in_ems(group[0].group), LONGEST_GROUP)
        total += max(heading, sum(_column_width(column, turns_ticks) for column in group))
    return total


def _column_width(column: Column, turns_ticks: bool) -> float:
    if column.kind == "tick":
        title_width = EM * width_in_ems(column.title)
        lines = math.ceil(title_width / LONGEST_TICK_TITLE)
        return LINE_HEIGHT * lines if turns_ticks else max(min(title_width, LONGEST_TICK_TITLE), LINE_HEIGHT)
    ems = [width_in_ems(column.title)]
    for cell in column.cells:
        spread = SPREAD_SIZE * width_in_ems(f"±{cell.spread}") if cell.spread else 0
        emphasis = 0.4 if cell.mark or cell.verdict == "better" else 0
        ems.append(width_in_ems(cell.text) + spread + emphasis)
    return min(EM * max(ems), LONGEST_TEXT)
