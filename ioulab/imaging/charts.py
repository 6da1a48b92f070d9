"""Matplotlib figures that leave no global state: no pyplot, no back end, no rcParams."""

import io
from pathlib import Path
from typing import BinaryIO

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from ioulab.imaging.drawing import class_colour
from ioulab.imaging.fonts import legible

INK = "#1f2937"
FAINT = "#c4c9d1"
DPI = 110
LEGEND_LIMIT = 20  # classes
LONGEST_NAME = 40  # characters


def new_figure(width: float, height: float, rows: int = 1, columns: int = 1) -> tuple[Figure, list[Axes]]:
    """Return a figure of that size in inches, and its grid of axes row by row."""
    figure = Figure((width, height), dpi=DPI, layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def save_figure(figure: Figure, path: Path | BinaryIO, dpi: int = DPI) -> None:
    """Save the figure to a file in the format of its suffix, or to a buffer as PNG."""
    _give_fonts(figure)
    figure.savefig(path, dpi=dpi)


def figure_pdf(figure: Figure) -> bytes:
    """Return the figure as a PDF file. Its fonts are embedded as TrueType, as publishers refuse Type 3."""
    has_only_truetype = all(file.lower().endswith(".ttf") for file in _give_fonts(figure))
    buffer = io.BytesIO()
    with rc_context({"pdf.fonttype": 42 if has_only_truetype else 3}):  # savefig has no argument for that
        figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()


def _give_fonts(figure: Figure) -> set[str]:
    """Give each text beyond ASCII a font that has its letters, and return those fonts' files."""
    files = set()
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            _, font_file = legible(text.get_text())
            text.set_fontproperties(FontProperties(fname=font_file, size=text.get_fontsize()))
            files.add(font_file)
    return files


def chart_colour(index: int) -> str:
    """Return the colour of that class or series, in matplotlib's notation."""
    return "#{:02x}{:02x}{:02x}".format(*class_colour(index))


def as_text(name: str) -> str:
    """Escape a user's name, so that matplotlib neither sets it as maths nor leaves it out of a legend."""
    shortened = " ".join(name.split()) if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 3] + "..."
    shown, _ = legible(shortened)
    if shown.startswith("_"):  # a legend skips such labels
        shown = " " + shown
    return shown.replace("$", r"\$")
