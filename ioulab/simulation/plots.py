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
FRAMES = 60
FRAME_MILLISECONDS = 90
LAST_FRAME_MILLISECONDS = 1500
PANEL_PIXELS = 280
START_COLOUR = (200, 204, 212)


def plot_curves(path: Path, errors: Mapping[str, Floats]) -> None:
    """Plot each loss's mean error by step, on a linear and a log scale. Errors are (steps + 1, points)."""
    figure, panels = new_figure(11, 4.2, columns=2)
    for axes, scale in zip(panels, ("linear", "log"), strict=True):
        for index, (name, loss_errors) in enumerate(errors.items()):
            axes.plot(loss_errors.mean(axis=1), color=chart_colour(index), label=as_text(name))
        axes.set(xlabel="step", ylabel="mean error", yscale=scale)
        axes.grid(alpha=0.25)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    save_figure(figure, path)


def plot_maps(path: Path, errors: Mapping[str, Floats], points: Floats) -> None:
    """Plot each loss's last error as a map of the (points, 2) starting points."""
    columns = min(len(errors), 5)
    rows = math.ceil(len(errors) / columns)
    figure, panels = new_figure(2.7 * columns + 1.6, 2.8 * rows + 0.5, rows, columns)
    for axes, (name, loss_errors) in zip(panels, errors.items(), strict=False):
        last_errors = np.nan_to_num(loss_errors[-1], nan=np.inf).clip(*ERROR_RANGE)
        surface = axes.tripcolor(
            points[:, 0], points[:, 1], last_errors, shading="gouraud", cmap="viridis", norm=LogNorm(*ERROR_RANGE)
        )
        axes.plot(CENTRE, CENTRE, "+", color="white", markeredgewidth=1.5)
        axes.set(aspect="equal", title=as_text(name))
    for axes in panels[len(errors) :]:
        axes.set_visible(False)
    figure.colorbar(surface, ax=panels, label="error", shrink=0.8)
    figure.suptitle("Error after the last step, by where the box started", color=INK)
    save_figure(figure, path)


def animate(path: Path, trajectories: Mapping[str, Floats], target: Floats) -> None:
    """Write a GIF with a panel for each loss. A trajectory is one box's (steps + 1, 4) cx, cy, w, h."""
    any_trajectory = next(iter(trajectories.values()))
    start_box = from_cxcywh(any_trajectory[0])
    target_box = from_cxcywh(target)
    # A panel shows a square around both boxes.
    top_left = np.minimum(target_box, start_box)[:2]
    bottom_right = np.maximum(target_box, start_box)[2:]
    side = 1.5 * (bottom_right - top_left).max()
    origin = np.tile((top_left + bottom_right - side) / 2, 2)
    blank = np.full((PANEL_PIXELS, PANEL_PIXELS, 3), WHITE, np.uint8)

    def frame(step: int) -> Image.Image:
        panels = []
        for index, (name, trajectory) in enumerate(trajectories.items()):
            boxes = np.stack((from_cxcywh(trajectory[step]), target_box, start_box))
            pixel_boxes = np.nan_to_num((boxes - origin) * PANEL_PIXELS / side).clip(-1, PANEL_PIXELS + 1)
            marks = Marks(pixel_boxes, (class_colour(index), BLACK, START_COLOUR), ("", "target", ""))
            panels.append(Panel(blank, marks, f"{name}, step {step}"))
        return Image.fromarray(contact_sheet(panels, PANEL_PIXELS)).quantize(64, Image.Quantize.FASTOCTREE)

    shares = np.linspace(0, 1, FRAMES + 1) ** 2  # the first steps, where most happens, get the most frames
    steps = np.unique((shares * (len(any_trajectory) - 1)).astype(int)).tolist()
    first, *rest = map(frame, steps)
    durations = [FRAME_MILLISECONDS] * len(rest) + [LAST_FRAME_MILLISECONDS]
    first.save(path, save_all=True, append_images=rest, duration=durations, loop=0)
