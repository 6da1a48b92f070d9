"""A study's result in plain sentences. Like its tables and charts, they give mAP in points: 100 times its value."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ioulab.evaluation.limits import is_crowded, limit_notice
from ioulab.study.arm_values import SCRATCH, training_length
from ioulab.study.code import CodeChanges
from ioulab.study.report.result import IMAGES_TO_RESAMPLE, ArmResult, Comparison, StudyResult
from ioulab.study.report.titles import model_title, value_title
from ioulab.study.report.verdicts import UNDECIDED
from ioulab.study.score import Basis
from ioulab.system.tables import counted, listed

POINTS = 100
WHAT_TO_VARY = (
    "the image size, the epochs, pretrained weights, the model or the amount of data, as in --vary imgsz=320,640"
)


def points(value: float) -> str:
    """Format an mAP in points."""
    return f"{POINTS * value:.1f}"


def signed_points(value: float) -> str:
    """Format a difference in points, with its sign. A tiny one gets more digits, because a verdict may rest on it."""
    if value == 0:
        return "0.0"
    return f"{POINTS * value:+.1f}" if round(POINTS * value, 1) else f"{POINTS * value:+.1g}"


def span(low: float | None, high: float | None) -> str:
    """Format an interval of differences in points, or return a dash if there is none."""
    return "-" if low is None or high is None else f"{signed_points(low)} to {signed_points(high)}"


def _at_most(bound: float) -> str:
    """Format an upper bound in points. It is rounded up, so that it stays true."""
    return f"{math.ceil(round(10 * POINTS * bound, 6)) / 10:.1f}"


def _names(arms: Sequence[ArmResult]) -> str:
    return listed([arm.name for arm in arms])


def _is_or_are(arms: Sequence[ArmResult]) -> str:
    return "is" if len(arms) == 1 else "are"


def headline(study: StudyResult) -> str:
    """Say what to do, and how sure that is."""
    choice = study.choice
    if choice is None:
        return "Use none of these arms: each diverged at least once. Lower lr0 or the box gain, or check your own loss."
    if not study.has_learnt:
        best = max(arm.mean() for arm in study.arms if not arm.diverged)
        return (
            f"Train for more epochs, or from pretrained --weights. At {points(best)} mAP points, "
            "these models have barely learnt, so there is no verdict."
        )
    if len(study.arms) == 1:
        return f"{choice.name} reaches {points(choice.mean())} mAP points, with no other arm to compare."
    if not study.compared:
        return f"Use {choice.name}. It is the only arm that never diverged."
    if study.bound is None:
        return "Add --seeds auto. One seed gives no verdict: it cannot tell a better arm from a lucky run."
    other = "other stable" if study.with_verdict("unstable") else "other"
    by_more = f" by more than {_at_most(study.bound)} mAP points" if study.bound > 0 else ""
    return f"Use {choice.name}. With 95% confidence, no {other} arm is better{by_more}."


def findings(study: StudyResult) -> Iterator[str]:
    """Yield a sentence for each kind of verdict, and then what to do next."""
    baseline = study.baseline.name
    for arm in study.with_verdict("unstable"):
        others = f" Its other runs average {points(arm.mean())} mAP points." if arm.finished else ""
        yield f"{arm.name} is unstable: it diverged in {arm.diverged} of {counted(len(arm.scores), 'run')}.{others}"
    if study.compared and study.baseline is not study.arms[0]:
        yield f"So {baseline} is the baseline, in place of {study.arms[0].name}."
    for verdict in ("better", "worse"):
        found = [(arm, comparison) for arm, comparison in study.compared if arm.verdict == verdict]
        if found:
            gaps = listed([f"{arm.name} ({signed_points(comparison.difference.mean)})" for arm, comparison in found])
            yield f"{gaps} {_is_or_are(study.with_verdict(verdict))} {verdict} than {baseline}."
    if equivalent := study.with_verdict("equivalent"):
        margin = f"{POINTS * study.info.margin:g} mAP point{'' if study.info.margin == 1 / POINTS else 's'}"
        yield f"{_names(equivalent)} {_is_or_are(equivalent)} equivalent to {baseline}: within {margin} of it."
        if study.choice is study.baseline and not study.with_verdict(UNDECIDED):
            among = _names([study.baseline, *equivalent])
            yield f"So the choice among {among} does not matter here. Next, vary {WHAT_TO_VARY}."
    yield from _undecided(study)


def _undecided(study: StudyResult) -> Iterator[str]:
    undecided = study.with_verdict(UNDECIDED)
    if not undecided or study.choice is None:
        return
    seeds = len(study.info.seeds)
    yield f"With {seeds} seeds, {_names(undecided)} {_is_or_are(undecided)} undecided."
    bounds = [
        f"{_at_most(comparison.upper_bound)} for {arm.name}"
        for arm, comparison in study.compared
        if arm.verdict == UNDECIDED and comparison.upper_bound is not None and comparison.upper_bound > 0
    ]
    if bounds:
        yield f"The gain over {study.choice.name}, in mAP points, is at most {listed(bounds)}."
    flags = [] if study.info.seeds_are_automatic else ["--seeds auto"]
    if seeds >= study.info.max_seeds:
        flags.append(f"--max-seeds {2 * seeds}")
    yield f"To learn more, give the same command with {' '.join(flags)}. No run is trained twice."


def caveats(study: StudyResult) -> Iterator[str]:
    """Yield what a reader must know before acting on the result."""
    yield from provenance(study)
    for arm in study.arms:
        epochs = arm.spec.settings.epochs
        if stopped := sum(len(score.history) < epochs for score in arm.finished):
            yield f"{arm.name} stopped early in {stopped} of {counted(len(arm.scores), 'run')}, by --patience."
        if arm.caution:
            yield f"{arm.name} differs from {study.arms[0].name} in more than one thing: {arm.caution}."
    if study.compared and study.info.images < IMAGES_TO_RESAMPLE:
        yield f"The scores come from only {counted(study.info.images, 'image')}, so they say little about other images."
    if wider := [arm for arm, comparison in study.compared if _passes_the_margin(arm, comparison, study.info.margin)]:
        yield (
            f"For {_names(wider)}, the interval over seeds passes the margin. That interval allows for all the arms "
            "at once. Equivalence is tested for each arm alone, which gives a narrower interval."
        )
    if fragile := [arm for arm, comparison in study.compared if _may_not_carry_over(arm, comparison)]:
        yield (
            f"For {_names(fragile)}, resampling the images moves the difference across zero. "
            "The difference may not hold on other images."
        )
    if len(study.with_verdict("better")) > 1:
        yield (
            "Arms are tested against the baseline alone. "
            "To rank the better arms, run the study again with one of them first. No run is trained twice."
        )


def provenance(study: StudyResult) -> Iterator[str]:
    """Yield what is unusual about the data, the scoring or the code. This goes wherever the numbers go."""
    for warning in study.info.dataset_warnings:
        yield f"Dataset: {warning}"
    records = study.info.dataset.splits[study.info.split]
    limits = {score.detection_limit for arm in study.arms for score in arm.finished}
    if None in limits and is_crowded(records):
        yield "Runs of IoULab 0.2.0 were scored with COCO's limit on detections, which is too low for these images."
    for limit in filter(None, limits):
        if notice := limit_notice(records, limit):
            yield notice
    arms_of_run = defaultdict(list)
    for arm in study.arms:
        arms_of_run[arm.runs[0]].append(arm)
    for twins in arms_of_run.values():
        if len(twins) > 1:
            yield f"{_names(twins)} are the same runs: nothing that they read differs."
    runs = {run.absolute() for arm in study.arms for run in arm.runs}
    if changes := [change for run, change in study.info.other_code.items() if run in runs]:
        yield (
            f"{len(changes)} of the {counted(len(runs), 'run')} were reused, though the code has changed since they "
            f"were trained: {CodeChanges.join(changes)}."
        )


def _passes_the_margin(arm: ArmResult, comparison: Comparison, margin: float) -> bool:
    difference = comparison.difference
    return arm.verdict == "equivalent" and max(-(difference.low or 0), difference.high or 0) > margin


def _may_not_carry_over(arm: ArmResult, comparison: Comparison) -> bool:
    over_images = comparison.over_images
    return arm.verdict in ("better", "worse") and over_images is not None and over_images[0] <= 0 <= over_images[1]


def dataset_name(study: StudyResult) -> str:
    """Name the dataset by its folder, as many datasets have a file called data.yaml."""
    source = study.info.dataset.source
    return source.name if source.is_dir() else f"{source.parent.name}/{source.name}"


def caption(study: StudyResult) -> str:
    """State the conditions under which a table's numbers hold."""
    return f"COCO mAP in points at the last epoch, {scored_on(study)}. {conditions(study)}"


def scored_on(study: StudyResult) -> str:
    """Name the images and the seeds that a table's means are over."""
    info = study.info
    one_class = ", with all classes as one" if info.settings.single_cls else ""
    images = counted(info.images, f"{info.split} image")
    return f"on {images} of {dataset_name(study)}{one_class}, over {seed_counts(study)}"


def seed_counts(study: StudyResult) -> str:
    """Say how many seeds the arms have."""
    fewest = min(len(arm.scores) for arm in study.arms)
    most = len(study.info.seeds)
    return counted(most, "seed") if fewest == most else f"{fewest} to {most} seeds"


def conditions(study: StudyResult) -> str:
    """Say in one sentence how the arms were trained."""
    models = " or ".join(dict.fromkeys(map(model_and_start, study.arms)))
    recipes = listed(list(dict.fromkeys(arm.arm.hyp.recipe.recipe for arm in study.arms)))
    length = training_length([arm.spec for arm in study.arms])
    shares = sorted({arm.spec.settings.fraction for arm in study.arms})
    share = (
        "" if shares == [1] else f" on {' or '.join(value_title('fraction', share) for share in shares)} of the data"
    )
    tuned = ", box gains tuned" if study.baseline.gains_tried else ""
    return f"Model {models}, recipe {recipes}, {length}{share}, batch {study.info.settings.batch_size}{tuned}."


def model_and_start(arm: ArmResult) -> str:
    """Name an arm's network, and the weights that it starts from."""
    model = model_title(arm.values["cfg"])
    weights = arm.values["weights"]
    if weights == SCRATCH:
        return f"{model} with a pretrained backbone" if arm.spec.is_pretrained else model
    return f"{model} fine-tuned" if model == weights else f"{model} fine-tuned from {weights}"


def effects_note(study: StudyResult) -> str:
    """Explain the table of effects."""
    seeds = counted(min(len(arm.scores) for arm in study.arms), "seed")
    return (
        f"Each factor's effect in mAP points, averaged over the other factors and over {seeds}. "
        "Range is the least and the most that it gains at any one setting of those factors."
    )


def costs_note(study: StudyResult) -> str:
    """Explain the table of costs."""
    note = f"ms is one image with resizing and NMS, in PyTorch on {study.timed_on}, timed while no run went on."
    if study.unbeaten:
        note += " Unbeaten: no other arm is as good in both mean mAP50-95 and time, and better in one. That is no test."
    return note


def basis_note(study: StudyResult) -> str:
    """Say which of the main table's numbers are plain COCO mAP, and which give the verdict."""
    if study.basis is Basis.PLAIN:
        return ""
    return (
        f"Views is mAP50-95 averaged over {study.basis.value}, which varies less between seeds. "
        "The difference and the verdict are based on it. The mAP columns are plain COCO mAP."
    )


def legend(study: StudyResult) -> str:
    """Explain the main table's columns."""
    sentences = [basis_note(study)]
    if study.compared and study.looks.taken:
        comparisons = counted(study.looks.comparisons, "comparison")
        looks = counted(len(study.looks.taken), "look")
        sentences.append(f"The interval over seeds gives the verdict, and allows for {comparisons} and {looks}.")
    if study.compared:
        sentences.append("The interval over images shows how far the difference moves when the images are resampled.")
    return " ".join(filter(None, sentences))
