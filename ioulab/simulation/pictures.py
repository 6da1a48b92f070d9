"""The simulation's error curves, error maps and animation."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm
from PIL import Image

from ioulab.imaging.charts import INK, as_text, chart_colour, new_figure, save_figure
from ioulab.imaging.drawing import BLACK, WHITE, Marks, Panel, class_colour, contact_sheet
from ioulab.simulation.regression import CENTRE
from ioulab.utils.boxes import Floats, from_cxcywh

ERROR_RANGE = (1e-3, 10)
FRAMES, FRAME_MILLISECONDS, PAUSE_MILLISECONDS, SCENE_SIDE = 60, 90, 1500, 280
START = (200, 204, 212)


def plot_curves(path: Path, errors: Mapping[str, Floats]) -> None:
    """Each loss has (steps + 1, points) errors."""
    figure, panels = new_figure(11, 4.2, columns=2)
    for axes, scale in zip(panels, ("linear", "log"), strict=True):
        for number, (name, of_loss) in enumerate(errors.items()):
            axes.plot(of_loss.mean(axis=1), color=chart_colour(number), label=as_text(name))
        axes.set(xlabel="step", ylabel="mean error", yscale=scale)
        axes.grid(alpha=0.25)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    save_figure(figure, path)


def plot_maps(path: Path, errors: Mapping[str, Floats], points: Floats) -> None:
    columns = min(len(errors), 5)
    rows = math.ceil(len(errors) / columns)
    figure, panels = new_figure(2.7 * columns + 1.6, 2.8 * rows + 0.5, rows, columns)
    for axes, (name, of_loss) in zip(panels, errors.items(), strict=False):
        last = np.nan_to_num(of_loss[-1], nan=np.inf).clip(*ERROR_RANGE)
        surface = axes.tripcolor(
            points[:, 0], points[:, 1], last, shading="gouraud", cmap="viridis", norm=LogNorm(*ERROR_RANGE)
        )
        axes.plot(CENTRE, CENTRE, "+", color="white", markeredgewidth=1.5)
        axes.set(aspect="equal", title=as_text(name))
    for axes in panels[len(errors) :]:
        axes.set_visible(False)
    figure.colorbar(surface, ax=panels, label="error", shrink=0.8)
    figure.suptitle("Error after the last step, by where the box started", color=INK)
    save_figure(figure, path)


def animate(path: Path, paths: Mapping[str, Floats], target: Floats) -> None:
    """Each loss has its box's (steps + 1, 4) cx, cy, w, h."""
    goal, start = from_cxcywh(target), from_cxcywh(next(iter(paths.values()))[0])
    low, high = np.minimum(goal, start)[:2], np.maximum(goal, start)[2:]
    side = 1.5 * (high - low).max()
    origin, blank = np.tile((low + high - side) / 2, 2), np.full((SCENE_SIDE, SCENE_SIDE, 3), WHITE, np.uint8)

    def panel(number: int, name: str, step: int) -> Panel:
        boxes = (np.stack((from_cxcywh(paths[name][step]), goal, start)) - origin) * SCENE_SIDE / side
        marks = Marks(
            np.nan_to_num(boxes).clip(-1, SCENE_SIDE + 1), (class_colour(number), BLACK, START), ("", "target", "")
        )
        return Panel(blank, marks, f"{name}, step {step}")

    last = len(next(iter(paths.values()))) - 1  # the first steps, where most happens, get the most frames
    steps = np.unique((np.linspace(0, 1, FRAMES + 1) ** 2 * last).astype(int)).tolist()
    sheets = (
        contact_sheet([panel(number, name, step) for number, name in enumerate(paths)], SCENE_SIDE) for step in steps
    )
    first, *rest = (Image.fromarray(sheet).quantize(64, Image.Quantize.FASTOCTREE) for sheet in sheets)
    first.save(
        path,
        save_all=True,
        append_images=rest,
        duration=[FRAME_MILLISECONDS] * len(rest) + [PAUSE_MILLISECONDS],
        loop=0,
    )
