"""A study's result in plain sentences."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ioulab.study.report.result import Comparison, StudyResult
from ioulab.study.report.statistics import SEED_LIMIT, TIE
from ioulab.system.tables import counted, signed


def seed_count(seeds: int | None) -> str:
    """Format a result of `seeds_to_detect`."""
    if seeds is None:
        return "-"
    return f"{seeds}+" if seeds >= SEED_LIMIT else str(seeds)


def listed(names: Sequence[str]) -> str:
    """Join the names as in 'a, b and c'."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def conclusion(study: StudyResult) -> str:
    """Say which arms are better than the baseline, which are worse, and which cannot be told apart from it."""
    baseline = study.baseline
    seeds = len(study.info.seeds)
    if not study.compared:
        return f"{baseline.name} reaches mAP50-95 {baseline.mean():.3f}, with no other arm to compare."
    if seeds == 1:
        return "One seed gives no verdict: it cannot tell a better arm from a lucky run. Add --seeds 5."
    sentences = []
    for verdict in ("better", "worse"):
        arms = [
            f"{arm.name} ({signed(comparison.difference.mean)} mAP50-95)"
            for arm, comparison in study.compared
            if arm.verdict == verdict
        ]
        if arms:
            verb = "is" if len(arms) == 1 else "are"
            sentences.append(f"{listed(arms)} {verb} {verdict} than {baseline.name}.")
    ties = [arm.name for arm in study.arms if arm.verdict == TIE]
    if ties:
        verb = "shows" if len(ties) == 1 else "show"
        sentences.append(f"With {seeds} seeds, {listed(ties)} {verb} {TIE} from {baseline.name}.")
    return " ".join(sentences)


def caveats(study: StudyResult) -> Iterator[str]:
    """Yield what a reader must know before acting on the conclusion."""
    yield from _unfinished_runs(study)
    for arm, comparison in study.compared:
        if caution := comparison.hyp_diff.caution():
            yield f"{arm.name} differs from the baseline in more than one thing: {caution}."
    fragile = [arm.name for arm, comparison in study.compared if _may_not_carry_over(comparison)]
    if fragile:
        yield (
            f"For {listed(fragile)}, resampling the images moves the difference across zero. "
            "The difference may not hold on other images."
        )
    if sum(arm.verdict == "better" for arm in study.arms) > 1:
        yield (
            "Arms are tested against the baseline alone. "
            "To rank the better arms, run the study again with one of them first. No run is trained twice."
        )
    needed = _seeds_to_settle_ties(study)
    if needed > len(study.info.seeds):
        yield f"This does not prove a tie: detecting one mAP point (0.010) would take about {seed_count(needed)} seeds."


def _unfinished_runs(study: StudyResult) -> Iterator[str]:
    runs = counted(len(study.info.seeds), "run")
    epochs = study.info.settings.epochs
    for arm in study.arms:
        if arm.diverged:
            yield f"{arm.name} diverged in {arm.diverged} of {runs}; each such run counts as mAP 0."
        stopped = sum(not score.diverged and len(score.history) < epochs for score in arm.scores)
        if stopped:
            yield f"{arm.name} stopped early in {stopped} of {runs}, by --patience."


def _may_not_carry_over(comparison: Comparison) -> bool:
    low, high = comparison.over_images
    return comparison.difference.verdict in ("better", "worse") and low <= 0 <= high


def _seeds_to_settle_ties(study: StudyResult) -> int:
    """Return the median number of seeds that the tied arms need to detect one mAP point, or 0 if none is known."""
    needed = [
        comparison.seeds_for_one_point
        for arm, comparison in study.compared
        if arm.verdict == TIE and comparison.seeds_for_one_point
    ]
    return round(np.median(needed)) if needed else 0


def caption(study: StudyResult) -> str:
    """State the conditions under which a table's numbers hold."""
    info = study.info
    settings = info.settings
    images = counted(len(info.dataset.splits[info.split]), f"{info.split} image")
    seeds = counted(len(info.seeds), "seed")
    recipes = listed(list(dict.fromkeys(arm.arm.hyp.recipe.recipe for arm in study.arms)))
    start = f"from {Path(settings.weights).name}" if settings.weights else Path(settings.cfg).name
    epochs = counted(settings.epochs, "epoch")
    tuned = ", box gains tuned" if study.baseline.gains_tried else ""
    return (
        f"COCO mAP at the last epoch on {images} of {info.dataset.source.name}, over {seeds}. "
        f"Recipe {recipes}, {start}, {epochs} {settings.geometry}, batch {settings.batch_size}{tuned}."
    )


def legend(study: StudyResult) -> str:
    """Explain the main table's two intervals."""
    if not study.compared:
        return ""
    return (
        f"The interval over seeds gives the verdict, and allows for {counted(len(study.compared), 'comparison')}. "
        "The interval over images shows how far the same difference moves when the images are resampled."
    )
