"""A search's charts."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from ioulab.imaging.charts import FAINT, as_text, chart_colour, new_figure, save_figure

COLUMNS = 4


def plot_progress(path: Path, ended: Mapping[int, FrozenTrial]) -> None:
    figure, (order, curves) = new_figure(11, 4.2, columns=2)
    whole = {index: trial.value or 0.0 for index, trial in ended.items() if trial.state == TrialState.COMPLETE}
    order.plot(list(whole), list(whole.values()), "o", color=chart_colour(0), label="run to its end")
    order.step(
        list(whole),
        np.maximum.accumulate(list(whole.values())),
        where="post",
        color=chart_colour(1),
        label="best so far",
    )
    order.set(xlabel="trial", ylabel="AP at the last epoch")
    order.legend(frameon=False)
    for index, trial in ended.items():
        epochs, values = list(trial.intermediate_values), list(trial.intermediate_values.values())
        curves.plot(epochs, values, ".-", color=chart_colour(0) if index in whole else FAINT, linewidth=1, alpha=0.7)
    curves.set(xlabel="epoch", ylabel="AP", title="Pruned trials are grey")
    for axes in (order, curves):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    save_figure(figure, path)


def plot_parameters(
    path: Path, trials: Sequence[FrozenTrial], best: FrozenTrial, space: Mapping[str, BaseDistribution]
) -> None:
    rows = math.ceil(len(space) / COLUMNS)
    figure, panels = new_figure(3.2 * COLUMNS, 2.5 * rows + 0.4, rows, COLUMNS)
    colours = [chart_colour(0) if trial.state == TrialState.COMPLETE else FAINT for trial in trials]
    for axes, (key, distribution) in zip(panels, space.items(), strict=False):
        *places, chosen = (
            as_text(one) if isinstance(one := trial.params[key], str) else one for trial in (*trials, best)
        )
        axes.scatter(places, [trial.value or 0 for trial in trials], 16, colours)
        axes.scatter([chosen], [best.value or 0], 130, chart_colour(1), marker="*")
        axes.set_title(f"{key} = {chosen if isinstance(chosen, str) else format(chosen, '.4g')}", size=10)
        if isinstance(distribution, FloatDistribution) and distribution.log:
            axes.set_xscale("log")
            axes.set_xlim(distribution.low / 1.1, distribution.high * 1.1)
            axes.xaxis.set(
                major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter=NullFormatter()
            )
    for axes in panels[len(space) :]:
        axes.set_visible(False)
    figure.suptitle(
        "AP by each value tried. The star is the best trial; grey ones were pruned, and show their AP by then.", size=11
    )
    save_figure(figure, path)
