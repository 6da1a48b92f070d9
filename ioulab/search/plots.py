"""A search's charts."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from ioulab.imaging.charts import FAINT, as_text, chart_colour, new_figure, save_figure

COLUMNS = 4


def plot_progress(path: Path, ended: Mapping[int, FrozenTrial]) -> None:
    """Plot each trial's final mAP in order, beside each trial's learning curve."""
    figure, (by_trial, by_epoch) = new_figure(11, 4.2, columns=2)
    finished = {index: trial.value or 0.0 for index, trial in ended.items() if trial.state == TrialState.COMPLETE}
    indices = list(finished)
    scores = list(finished.values())
    by_trial.plot(indices, scores, "o", color=chart_colour(0), label="run to its end")
    by_trial.step(indices, np.maximum.accumulate(scores), where="post", color=chart_colour(1), label="best so far")
    by_trial.set(xlabel="trial", ylabel="mAP50-95 at the last epoch")
    by_trial.legend(frameon=False)
    for trial in ended.values():
        curve = trial.intermediate_values
        by_epoch.plot(list(curve), list(curve.values()), ".-", color=_colour(trial), linewidth=1, alpha=0.7)
    by_epoch.set(xlabel="epoch", ylabel="mAP50-95", title="Pruned trials are grey")
    for axes in (by_trial, by_epoch):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    save_figure(figure, path)


def plot_parameters(
    path: Path, trials: Sequence[FrozenTrial], best: FrozenTrial, space: Mapping[str, BaseDistribution]
) -> None:
    """Plot mAP against each key of the search, one panel a key."""
    rows = math.ceil(len(space) / COLUMNS)
    figure, panels = new_figure(3.2 * COLUMNS, 2.5 * rows + 0.4, rows, COLUMNS)
    scores = [trial.value or 0 for trial in trials]
    colours = [_colour(trial) for trial in trials]
    for axes, (key, distribution) in zip(panels, space.items(), strict=False):
        axes.scatter([_value(trial, key) for trial in trials], scores, 16, colours)
        best_value = _value(best, key)
        axes.scatter([best_value], [best.value or 0], 130, chart_colour(1), marker="*")
        shown = best_value if isinstance(best_value, str) else f"{best_value:.4g}"
        axes.set_title(f"{key} = {shown}", size=10)
        if isinstance(distribution, FloatDistribution) and distribution.log:
            _use_log_scale(axes, distribution)
    for axes in panels[len(space) :]:
        axes.set_visible(False)
    title = "mAP50-95 by each value tried. The star is the best trial. Pruned trials are grey, at their last score."
    figure.suptitle(title, size=11)
    save_figure(figure, path)


def _colour(trial: FrozenTrial) -> str:
    return chart_colour(0) if trial.state == TrialState.COMPLETE else FAINT


def _value(trial: FrozenTrial, key: str) -> Any:
    """Return the trial's value of the key: a number, or the name of a box loss."""
    value = trial.params[key]
    return as_text(value) if isinstance(value, str) else value


def _use_log_scale(axes: Axes, distribution: FloatDistribution) -> None:
    axes.set_xscale("log")
    axes.set_xlim(distribution.low / 1.1, distribution.high * 1.1)
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=NullFormatter())
