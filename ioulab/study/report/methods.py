"""A paragraph for a paper's methods section: what was run, and how it was tested."""

from collections.abc import Callable, Iterator

import torch

from ioulab import __version__
from ioulab.datasets.fraction import images_in_fraction
from ioulab.study.arm_values import ArmValues, training_length
from ioulab.study.design import Factor
from ioulab.study.report import titles, wording
from ioulab.study.report.result import ArmResult, StudyResult
from ioulab.study.rounds import GAIN_FACTORS
from ioulab.study.score import Basis
from ioulab.system.tables import counted, listed

KEY_PHRASES = {"fraction": "share of the training images", "weights": "initial weights"}
SWITCHES = ("freeze", "rect", "multi_scale", "noautoanchor")
NAMED_ELSEWHERE = ("loss", "box_loss", "recipe", "optimizer", "lr0")


def methods(study: StudyResult) -> str:
    """Return the paragraph. Each sentence follows from what the study recorded."""
    sentences = [*_design(study), *_training(study), *_scoring(study), *_testing(study), *_costs(study)]
    return " ".join([*sentences, *wording.provenance(study)])


def _either(study: StudyResult, spell: Callable[[ArmResult], object]) -> str:
    """Join the distinct values that the arms have with 'or'."""
    return " or ".join(dict.fromkeys(str(spell(arm)) for arm in study.arms))


def _design(study: StudyResult) -> Iterator[str]:
    info = study.info
    images = counted(len(info.trained_on.splits["train"]), "training image")
    classes = counted(len(info.trained_on.names), "class", "classes")
    verb = "compared" if len(study.arms) > 1 else "trained"
    software = f"IoULab {__version__} and PyTorch {torch.__version__.partition('+')[0]}"
    yield (
        f"We {verb} {counted(len(study.arms), 'configuration')} on {wording.dataset_name(study)} ({images}, {classes}) "
        f"with {'IoULab' if info.other_code else software}."
    )
    if factors := list(map(_factor, study.design.factors)):
        crossed = ", in all combinations" if study.design.is_crossed else ""
        yield f"They differ in {listed(factors)}{crossed}; the first of each is the baseline's."
    shares = sorted({arm.spec.settings.fraction for arm in study.arms} - {1})
    if shares:
        counts = " or ".join(f"{images_in_fraction(info.trained_on, share):,}" for share in shares)
        yield f"Subsets of {counts} training images were drawn anew for each seed, a larger one holding any smaller."


def _factor(factor: Factor) -> str:
    """Name a factor and list its levels."""
    names = [KEY_PHRASES.get(key) or titles.key_title(key).lower() for key in factor.keys]
    levels = [", ".join(map(titles.value_title, factor.keys, level)) for level in factor.levels]
    return f"{listed(names)} ({'; '.join(levels)})"


def _training(study: StudyResult) -> Iterator[str]:
    settings = study.info.settings
    start = "" if any(arm.spec.is_pretrained for arm in study.arms) else ", from scratch"
    optimizers = _either(study, lambda arm: arm.spec.hyp.recipe.optimizer)
    rates = _either(study, lambda arm: f"{arm.spec.hyp.recipe.lr0:g}")
    recipes = _either(study, lambda arm: arm.spec.hyp.recipe.recipe)
    yield f"The model was {_either(study, wording.model_and_start)}{start}."
    yield (
        f"Each run took {training_length([arm.spec for arm in study.arms])}, with batch size {settings.batch_size} in "
        f"{settings.precision}, under IoULab's {recipes} recipe ({optimizers}, peak learning rate {rates})."
    )
    losses = [arm.spec.hyp.loss for arm in study.arms]
    has_one_box_loss = len({loss.box_loss for loss in losses}) == 1 and all(loss.family.has_box_loss for loss in losses)
    box_loss = f", with {titles.loss_title(losses[0].box_loss)} as its box term" if has_one_box_loss else ""
    yield f"The loss was that of {_either(study, lambda arm: f'YOLO{arm.spec.hyp.loss.loss}')}{box_loss}."
    if shared := _shared_changes(study):
        yield f"All runs had {listed(shared)}."
    if study.baseline.gains_tried:
        factors = listed([f"{factor:g}" for factor in sorted(GAIN_FACTORS)])
        yield f"Each box gain was the best of {factors} times its starting value, on held-out training images."
    if patience := max(arm.spec.settings.patience for arm in study.arms):
        yield f"A run could stop early, after up to {counted(patience, 'epoch')} with no improvement."
    pairing = "; with the same seed, the layers that two configurations share started from the same weights"
    has_one_start = len({arm.spec.digests.weights for arm in study.arms}) == 1
    is_paired = len(study.arms) > 1 and has_one_start and not study.info.other_code  # other code may draw otherwise
    yield f"Each configuration was trained with {wording.seed_counts(study)}{pairing if is_paired else ''}."
    if study.info.seeds_are_automatic:
        yield f"Seeds were added in rounds until a configuration was decided, up to {study.info.max_seeds}."


def _shared_changes(study: StudyResult) -> list[str]:
    """List what the user set for all arms alike, and no other sentence names."""
    varied = {key for factor in study.design.factors for key in factor.keys}
    shared: ArmValues = {}
    for arm in study.arms:
        keys = [*(key for key in SWITCHES if arm.values[key]), *arm.spec.hyp.written_values()]
        shared |= {key: arm.values[key] for key in keys if key in arm.values and key not in {*varied, *NAMED_ELSEWHERE}}
    return [f"{key} {titles.value_title(key, value)}" for key, value in shared.items()]


def _scoring(study: StudyResult) -> Iterator[str]:
    info = study.info
    is_held_out = info.split == "val" and info.dataset.held_out
    split = "test" if info.split == "test" else "validation"
    images = counted(info.images, f"{'held-out' if is_held_out else split} image")
    spread = ", as the mean and standard deviation over seeds" if len(info.seeds) > 1 else ""
    yield f"We report COCO mAP of the last epoch on {images}{spread}."
    if any(arm.has("P") for arm in study.arms):
        yield "Precision and recall are at IoU 0.5, and at the confidence with the best mean F1."
    if unstable := study.with_verdict("unstable"):
        names = listed([arm.title for arm in unstable])
        yield f"Runs of {names} diverged; they are left out of the means, and those configurations were not tested."


def _testing(study: StudyResult) -> Iterator[str]:
    if not study.compared:
        return
    if study.bound is None:
        yield "No difference was tested for significance."
        return
    over_views = "" if study.basis is Basis.PLAIN else f" averaged over {study.basis.value}"
    baseline = "the baseline" if study.baseline is study.arms[0] else study.baseline.title
    looks = study.looks
    levels = listed([f"{100 * look.alpha:.3g}% at {look.seeds} seeds" for look in looks.taken])
    yield (
        f"Each configuration was compared with {baseline} on mAP50-95{over_views}, by a "
        "two-sided t test paired by seed. Its variance was pooled over the configurations, unless the pair's own was "
        f"larger, and it had Bonferroni's correction for {counted(looks.comparisons, 'comparison')}. "
        f"The family-wise error rate of 5% was spent over successive analyses ({levels})."
    )
    if study.with_verdict("equivalent"):
        margin = f"{wording.POINTS * study.info.margin:g}"
        yield f"Equivalence was shown by two one-sided tests, with a margin of ±{margin} in mAP points."
    if study.effects:
        yield (
            "Each factor's effect, averaged over the other factors, was tested in the same way, as a separate family "
            f"of {counted(len(study.effects), 'comparison')}."
        )


def _costs(study: StudyResult) -> Iterator[str]:
    if machine := study.timed_on:
        tiles = " (one tile, where tiles are used)" if any(arm.spec.settings.tile for arm in study.arms) else ""
        yield (
            f"GFLOPs count a multiply-add as two operations, on a square input of the training size{tiles}. Latency "
            f"is the median for one image in PyTorch at float32, with resizing and NMS, on {machine}."
        )
