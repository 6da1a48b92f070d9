"""Matplotlib figures that touch no global state: no pyplot, no back end, no rcParams."""

from pathlib import Path
from typing import BinaryIO

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from ioulab.imaging.drawing import class_colour
from ioulab.imaging.fonts import legible

INK, FAINT = "#1f2937", "#c4c9d1"
DPI = 110
LEGEND_LIMIT = 20  # classes


def new_figure(width: float, height: float, rows: int = 1, columns: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure((width, height), dpi=DPI, layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def save_figure(figure: Figure, path: Path | BinaryIO, dpi: int = DPI) -> None:
    """To a file in the format of its suffix, or to a buffer as PNG."""
    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontproperties(FontProperties(fname=legible(text.get_text())[1], size=text.get_fontsize()))
    figure.savefig(path, dpi=dpi)


def chart_colour(number: int) -> str:
    return "#{:02x}{:02x}{:02x}".format(*class_colour(number))


def as_text(name: str) -> str:
    """A user's name that matplotlib will neither set as maths nor leave out of a legend."""
    shown = legible(" ".join(name.split()) if len(name) <= 40 else name[:37] + "...")[0]
    return (" " if shown.startswith("_") else "") + shown.replace("$", r"\$")
