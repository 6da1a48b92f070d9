"""The look of a study's charts: as wide as a journal's column, with no title, and legible in grey."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ioulab.imaging.charts import as_text, chart_colour, new_figure
from ioulab.study.report.result import ArmResult, StudyResult

WIDTH = 3.4  # inches
FONT_SIZE = 8
SMALL_FONT_SIZE = 7
LEGEND_CHARACTERS = 60  # that fit the width
LEGEND_ROW_HEIGHT = 0.15
MARKERS = "os^DvP<X>*"
DASHES = (
    "solid",
    (0, (4, 1.5)),
    (0, (1, 1.2)),
    (0, (5, 1.2, 1, 1.2)),
    (0, (8, 2)),
    (0, (3, 1, 1, 1, 1, 1)),
    (0, (2, 3)),
)
HATCHES = ("", "////", "....", "\\\\\\\\", "xxxx", "||||", "oo", "++++", "**")


@dataclass(frozen=True)
class ArmStyle:
    """Holds how an arm is drawn in every chart. Colour is never all that tells it from another."""

    arm: ArmResult
    index: int

    @property
    def label(self) -> str:
        """Return the arm's name for a chart."""
        return as_text(self.arm.title)

    @property
    def colour(self) -> str:
        """Return the arm's colour."""
        return chart_colour(self.index)

    @property
    def marker(self) -> str:
        """Return the shape of the arm's points."""
        return MARKERS[self.index % len(MARKERS)]

    @property
    def line(self) -> dict[str, Any]:
        """Return the keywords of the arm's line."""
        dashes = DASHES[self.index % len(DASHES)]
        return {"color": self.colour, "linestyle": dashes, "linewidth": 1.1, "marker": self.marker, "markersize": 3}

    @property
    def bar(self) -> dict[str, Any]:
        """Return the keywords of the arm's bars."""
        hatch = HATCHES[self.index % len(HATCHES)]
        return {"facecolor": (self.colour, 0.35), "edgecolor": self.colour, "linewidth": 0.5, "hatch": hatch}


def shown_arms(study: StudyResult) -> list[ArmStyle]:
    """Return the arms that have a run which did not diverge. The charts show only such runs."""
    return [ArmStyle(arm, index) for index, arm in enumerate(study.arms) if arm.finished]


def column_figure(height: float, grid: Literal["both", "x"] = "both") -> tuple[Figure, Axes]:
    """Return a figure of that height in inches, before its legend, and its axes."""
    figure, (axes,) = new_figure(WIDTH, height)
    axes.tick_params(labelsize=SMALL_FONT_SIZE, length=2.5)
    axes.xaxis.label.set_fontsize(FONT_SIZE)
    axes.yaxis.label.set_fontsize(FONT_SIZE)
    axes.grid(axis=grid, alpha=0.25)
    axes.set_axisbelow(True)
    return figure, axes


def with_legend(figure: Figure, entries: Sequence[tuple[Artist, str]] | None = None) -> Figure:
    """Put a legend above the axes, and make the figure taller by it. By default it has all that has a label."""
    handles, labels = zip(*entries, strict=True) if entries else figure.axes[0].get_legend_handles_labels()
    column_characters = max(map(len, labels)) + 8  # with the handle and the gap
    rows = math.ceil(len(labels) / max(LEGEND_CHARACTERS // column_characters, 1))
    columns = math.ceil(len(labels) / rows)
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW_HEIGHT * rows)
    spacing = {"columnspacing": 1, "handlelength": 2.4, "handletextpad": 0.5, "borderpad": 0}
    figure.legend(
        handles, labels, loc="outside upper center", ncols=columns, frameon=False, fontsize=SMALL_FONT_SIZE, **spacing
    )
    return figure
