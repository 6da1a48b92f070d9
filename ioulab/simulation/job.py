"""ioulab simulate: each loss pulls boxes towards their targets by gradient descent."""

import logging
from pathlib import Path

import torch

from ioulab.config.options.common import CLASSIC_FIVE
from ioulab.config.options.training import SimulateOptions
from ioulab.plugins import load_plugins
from ioulab.simulation import plots
from ioulab.simulation.regression import CENTRE, descend, regression_errors, start_points
from ioulab.system.concurrency import progress
from ioulab.system.files import write_atomically
from ioulab.system.run_folders import make_run_folder
from ioulab.system.tables import csv_text, format_table
from ioulab.utils.box_loss_names import parse_box_losses

log = logging.getLogger(__name__)
OUTPUTS = ("errors.csv", "error_curves.png", "error_maps.png", "regression.gif")
SHOWN_SHARES = (0, 0.1, 0.25, 0.5, 1)  # of the steps
# The animated pair, as cx, cy, w, h. The two boxes do not overlap, and their shapes differ.
ANIMATED_START = (8.6, 8.8, 0.7, 1.4)
ANIMATED_TARGET = (CENTRE, CENTRE, 1.4, 0.7)


def run_simulation(options: SimulateOptions) -> None:
    """Run the experiment for each box loss, log its errors, and save a table, charts and an animation."""
    load_plugins(options.plugin)
    losses = list(dict.fromkeys(parse_box_losses(options.box_loss or CLASSIC_FIVE)))
    points = start_points(options.points)
    folder = make_run_folder(options.project, options.name, options.exist_ok, OUTPUTS)
    errors = {}
    for loss in progress(losses, "Simulating", unit="loss"):
        errors[loss] = regression_errors(loss, points, options.steps).numpy()

    mean_errors = {loss: loss_errors.mean(axis=1).tolist() for loss, loss_errors in errors.items()}
    _log_errors(mean_errors, options)
    _write_errors(folder / "errors.csv", mean_errors, options.steps)
    plots.plot_curves(folder / "error_curves.png", errors)
    plots.plot_maps(folder / "error_maps.png", errors, points.numpy())
    _animate(folder / "regression.gif", losses, options.steps)
    log.info("\nThis shows how each loss moves a box. To see which loss trains the better detector, use compare.")
    log.info("Results saved to %s", folder)


def _log_errors(mean_errors: dict[str, list[float]], options: SimulateOptions) -> None:
    steps = [round(share * options.steps) for share in SHOWN_SHARES]
    header = ["Loss", *(f"step {step}" for step in steps)]
    rows = [[loss, *(curve[step] for step in steps)] for loss, curve in mean_errors.items()]
    log.info("Mean L1 error of x, y, w and h, from %d starting points:\n", options.points)
    log.info("%s", format_table([header, *rows]))


def _write_errors(path: Path, mean_errors: dict[str, list[float]], steps: int) -> None:
    header = ["step", *mean_errors]
    rows = [[step, *(f"{curve[step]:.6f}" for curve in mean_errors.values())] for step in range(steps + 1)]
    write_atomically(path, csv_text([header, *rows]))


def _animate(path: Path, losses: list[str], steps: int) -> None:
    start = torch.tensor([ANIMATED_START])
    target = torch.tensor([ANIMATED_TARGET])
    trajectories = {loss: torch.cat(list(descend(loss, start, target, steps))).numpy() for loss in losses}
    plots.animate(path, trajectories, target[0].numpy())
