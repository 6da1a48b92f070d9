"""A study's outcome in plain sentences."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ioulab.study.report.result import Comparison, StudyResult
from ioulab.study.report.statistics import SEED_LIMIT, TIE
from ioulab.system.tables import counted, signed


def seed_count(seeds: int | None) -> str:
    return "-" if seeds is None else f"{seeds}+" if seeds >= SEED_LIMIT else str(seeds)


def listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def conclusion(outcome: StudyResult) -> str:
    baseline, seeds = outcome.baseline, len(outcome.info.seeds)
    if not outcome.compared:
        return f"{baseline.name} reaches AP {baseline.mean():.3f}, with no other arm to compare."
    if seeds == 1:
        return "One seed gives no verdict: it cannot tell a better arm from a lucky run. Add --seeds 5."
    sentences = []
    for verdict in ("better", "worse"):
        gaps = {arm.name: one.difference.mean for arm, one in outcome.compared if arm.verdict == verdict}
        if arms := [f"{name} ({signed(gap)} AP)" for name, gap in gaps.items()]:
            sentences.append(f"{listed(arms)} {'is' if len(arms) == 1 else 'are'} {verdict} than {baseline.name}.")
    if ties := [arm.name for arm in outcome.arms if arm.verdict == TIE]:
        shows = "shows" if len(ties) == 1 else "show"
        sentences.append(f"With {seeds} seeds, {listed(ties)} {shows} {TIE} from {baseline.name}.")
    return " ".join(sentences)


def caveats(outcome: StudyResult) -> Iterator[str]:
    """What a reader must know before acting on the conclusion."""
    seeds = len(outcome.info.seeds)
    for arm in outcome.arms:
        if arm.diverged:
            yield f"{arm.name} diverged in {arm.diverged} of {counted(seeds, 'run')}; each such run counts as AP 0."
        if early := sum(not one.diverged and len(one.history) < outcome.info.settings.epochs for one in arm.scores):
            yield f"{arm.name} stopped early in {early} of {counted(seeds, 'run')}, by --patience."
    for arm, one in outcome.compared:
        if caution := one.contrast.caution():
            yield f"{arm.name} differs from the baseline in more than one thing: {caution}."
    if fragile := [arm.name for arm, one in outcome.compared if _may_not_carry_over(one)]:
        yield f"For {listed(fragile)}, resampling the images moves the difference across zero: it may not last."
    if sum(arm.verdict == "better" for arm in outcome.arms) > 1:
        yield "Arms are tested against the baseline alone. To rank the better ones, put one first: no run is repeated."
    needed = [
        one.seeds_for_one_point for arm, one in outcome.compared if one.seeds_for_one_point and arm.verdict == TIE
    ]
    if needed and (usual := round(np.median(needed))) > seeds:
        yield f"This does not prove a tie: detecting one AP point (0.010) would take about {seed_count(usual)} seeds."


def _may_not_carry_over(comparison: Comparison) -> bool:
    return (
        comparison.difference.verdict in ("better", "worse")
        and comparison.over_images[0] <= 0 <= comparison.over_images[1]
    )


def caption(outcome: StudyResult) -> str:
    """All that the figures of a table hold for."""
    setting, run = outcome.info, outcome.info.settings
    recipes = listed(list(dict.fromkeys(arm.arm.hyp.recipe.recipe for arm in outcome.arms)))
    start = f"from {Path(run.weights).name}" if run.weights else Path(run.cfg).name
    images = counted(len(setting.dataset.splits[setting.split]), f"{setting.split} image")
    tuned = ", box gains tuned" if outcome.baseline.gains_tried else ""
    epochs, seeds = counted(run.epochs, "epoch"), counted(len(setting.seeds), "seed")
    return (
        f"COCO AP at the last epoch on {images} of {setting.dataset.source.name}, over {seeds}. "
        f"Recipe {recipes}, {start}, {epochs} {run.geometry}, batch {run.batch_size}{tuned}."
    )


def legend(outcome: StudyResult) -> str:
    if not outcome.compared:
        return ""
    return (
        f"The interval over seeds gives the verdict, and allows for {counted(len(outcome.compared), 'comparison')}. "
        "The interval over images shows how far the same difference moves when the images are resampled."
    )
