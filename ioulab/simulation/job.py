"""ioulab simulate: each loss pulls boxes towards their targets by gradient descent."""

import logging

import torch

from ioulab.config.options.common import CLASSIC_FIVE
from ioulab.config.options.training import SimulateOptions
from ioulab.plugins import load_plugins
from ioulab.simulation import pictures
from ioulab.simulation.regression import CENTRE, descend, errors, start_points
from ioulab.system.concurrency import progress
from ioulab.system.files import write_atomically
from ioulab.system.run_folders import make_run_folder
from ioulab.system.tables import csv_text, format_table
from ioulab.utils.box_loss_names import parse_box_losses

log = logging.getLogger(__name__)
OUTPUTS = ("errors.csv", "error_curves.png", "error_maps.png", "regression.gif")
SHOWN_SHARES = (0, 0.1, 0.25, 0.5, 1)  # of the steps
ANIMATED_START, ANIMATED_TARGET = (8.6, 8.8, 0.7, 1.4), (CENTRE, CENTRE, 1.4, 0.7)  # apart, and of another shape


def run_simulation(options: SimulateOptions) -> None:
    load_plugins(options.plugin)
    names, points = dict.fromkeys(parse_box_losses(options.box_loss or CLASSIC_FIVE)), start_points(options.points)
    folder = make_run_folder(options.project, options.name, options.exist_ok, OUTPUTS)
    found = {name: errors(name, points, options.steps).numpy() for name in progress(names, "Simulating", unit="loss")}
    means = {name: of_loss.mean(axis=1).tolist() for name, of_loss in found.items()}
    shown = [round(share * options.steps) for share in SHOWN_SHARES]
    rows = [[name, *(curve[step] for step in shown)] for name, curve in means.items()]
    log.info("Mean L1 error of x, y, w and h, from %d starting places:\n", options.points)
    log.info("%s", format_table([["Loss", *(f"step {step}" for step in shown)], *rows]))
    table = [[step, *(f"{curve[step]:.6f}" for curve in means.values())] for step in range(options.steps + 1)]
    write_atomically(folder / "errors.csv", csv_text([["step", *names], *table]))
    pictures.plot_curves(folder / "error_curves.png", found)
    pictures.plot_maps(folder / "error_maps.png", found, points.numpy())
    start, target = torch.tensor([ANIMATED_START]), torch.tensor([ANIMATED_TARGET])
    paths = {name: torch.cat(list(descend(name, start, target, options.steps))).numpy() for name in names}
    pictures.animate(folder / "regression.gif", paths, target[0].numpy())
    log.info("\nThis shows how each loss pulls, and not which trains the better detector: compare tells that.")
    log.info("Results saved to %s", folder)
