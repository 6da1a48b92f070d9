"""From the evidence to the few things that cost a model most.

A cause has a measured cost in mAP50-95, and the causes are ranked by it. A symptom only describes the model's errors,
so symptoms fill the places that no cause takes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from ioulab.diagnosis.evidence import Evidence
from ioulab.diagnosis.label_signal import LabelSignal
from ioulab.diagnosis.remedies import Remedies, Remedy
from ioulab.diagnosis.sizes import TINY
from ioulab.system.tables import counted, listed, span

MOST_FINDINGS = 3
LEAST_COST = 0.02  # another seed moves a small dataset's mAP50-95 by about this much
LEAST_GAIN = 0.01  # of another image size, which is measured on the same weights and images
LEAST_ERROR = 0.001  # a smaller one would be shown as nothing
LEAST_OBJECTS = 10  # in a band of sizes; fewer give no AP to go by
FEW_LABELS = 30
POOR_FIT = 0.5  # mAP50 on the training images
MOSTLY_LARGE = 0.7  # the share of the largest band of sizes
NAMED_AT_MOST = 3
ERRORS = {  # the title of each type, and what its detections or objects are
    "class": ("Objects get the wrong class", "detections that have the right box and the wrong class"),
    "class and place": ("Detections have the wrong class and box", "detections that are wrong in both"),
    "duplicate": ("Objects are found twice", "second detections of one object"),
    "background": ("False alarms", "detections that are far from every label"),
    "missed": ("Objects are missed", "objects that are far from every detection"),
}


@dataclass(frozen=True)
class Finding:
    """Holds one thing that limits a model."""

    topic: str  # labels, size, data, epochs, fit, errors or boxes
    title: str
    cost: float | None  # in mAP50-95; None for a symptom, or where only training again could tell
    evidence: list[str]  # in sentences
    remedy: Remedy

    @property
    def is_symptom(self) -> bool:
        """Tell whether it only describes the model's errors."""
        return self.topic in ("fit", "errors", "boxes")

    def to_dict(self) -> dict[str, Any]:
        """Return the finding as metrics.json holds it."""
        texts = {"evidence": " ".join(self.evidence), "advice": self.remedy.advice, "command": self.remedy.command}
        return {"topic": self.topic, "title": self.title, "cost": self.cost} | texts


def diagnose(evidence: Evidence, remedies: Remedies) -> list[Finding]:
    """Return up to three findings. Mixed-up training labels come first, as every other figure rests on them."""
    first = _mixed_training_labels(evidence, remedies)
    rules = (_size, _data, _epochs, _unlabelled, *(() if first else (_mixed_scored_labels,)))
    causes = [cause for rule in rules if (cause := rule(evidence, remedies))]
    causes.sort(key=lambda cause: cause.cost or 0, reverse=True)
    return [*filter(None, [first]), *causes, *_symptoms(evidence, remedies, causes)][:MOST_FINDINGS]


def _mixed_training_labels(evidence: Evidence, remedies: Remedies) -> Finding | None:
    if not evidence.train or not evidence.train.labels.mixups:
        return None
    sentences = _mixup_sentences(evidence, evidence.train.labels, "training")
    if evidence.train.trained_on.has_changed is False:
        sentences.append("It trained on those very labels, and still disagrees with them.")
    cost = None
    if evidence.labels.mixups:
        cost = evidence.labels.cost_of_mixups()
        sentences.append(_relabelling_sentence(evidence, cost))
    else:
        split = evidence.scored.split
        sentences.append(f"The {split} labels show no such mix-up, so only training again can tell what it costs.")
    title = f"Labels of {_mixed_classes(evidence, evidence.train.labels)} look mixed up"
    return Finding("labels", title, cost, sentences, remedies.review_labels(is_train_split=True))


def _mixed_scored_labels(evidence: Evidence, remedies: Remedies) -> Finding | None:
    if not evidence.labels.mixups or (cost := evidence.labels.cost_of_mixups()) < LEAST_COST:
        return None
    sentences = _mixup_sentences(evidence, evidence.labels, evidence.scored.split)
    sentences += [_relabelling_sentence(evidence, cost), "Either the labels or the model may be wrong."]
    title = f"The model and the labels disagree on {_mixed_classes(evidence, evidence.labels)}"
    return Finding("labels", title, cost, sentences, remedies.review_labels(is_train_split=False))


def _mixed_classes(evidence: Evidence, signal: LabelSignal) -> str:
    names = evidence.scored.dataset.names
    return f"{names[signal.mixups[0].seen]} and {names[signal.mixups[0].labelled]}"


def _mixup_sentences(evidence: Evidence, signal: LabelSignal, split: str) -> list[str]:
    names = evidence.scored.dataset.names
    return [
        f"The model takes {len(mixup.suspects):,} of {mixup.label_count:,} {split} labels of {names[mixup.labelled]} "
        f"for {names[mixup.seen]}, and is as sure of {mixup.confident_count:,} as of a usual {names[mixup.seen]}."
        for mixup in signal.mixups[:NAMED_AT_MOST]
    ]


def _relabelling_sentence(evidence: Evidence, cost: float) -> str:
    return f"With the model's classes on such {evidence.scored.split} labels, mAP50-95 would change by {cost:+.3f}."


def _unlabelled(evidence: Evidence, remedies: Remedies) -> Finding | None:
    """Name missing labels, unless the training images show none. On other images they are the model's false alarms."""
    signal = evidence.train.labels if evidence.train else evidence.labels
    if not (signal.unlabelled and evidence.labels.unlabelled):
        return None
    cost = evidence.labels.cost_of_unlabelled()
    split = evidence.scored.split
    sentences = [
        f"Beside {signal.label_count:,} {'training' if evidence.train else split} labels, the model sees "
        f"{len(signal.unlabelled):,} more objects of which it is as sure as of a usual labelled one.",
        f"If the {len(evidence.labels.unlabelled):,} such objects in {split} are real, counting them as false alarms "
        f"costs {cost:.3f}.",
    ]
    remedy = remedies.review_labels(is_train_split=evidence.train is not None)
    return Finding("labels", "Objects may lack labels", cost, sentences, remedy) if cost >= LEAST_COST else None


def _size(evidence: Evidence, remedies: Remedies) -> Finding | None:
    """Name the objects that are tiny at the network's input, or an image size at which the same weights do better."""
    tiny_cost, sentences = _tiny_objects(evidence)
    sizes = evidence.image_sizes
    gain = sizes.gain if sizes and sizes.gain_interval[0] > 0 else 0
    if sizes and gain >= LEAST_GAIN:
        sentences.append(
            f"With no new training, --imgsz {sizes.best_size} scores {sizes.ap_by_size[sizes.best_size]:.3f} in place "
            f"of {sizes.ap_by_size[sizes.own_size]:.3f} (the gain's 95% interval: {span(*sizes.gain_interval)})."
        )
        if gain > tiny_cost or tiny_cost < LEAST_COST:
            is_larger = sizes.best_size > sizes.own_size
            remedy = remedies.larger_images() if is_larger else remedies.image_size(sizes.best_size)
            return Finding(
                "size", f"The image size is too {'small' if is_larger else 'large'}", gain, sentences, remedy
            )
    if tiny_cost < LEAST_COST:
        return None
    return Finding(
        "size", "The image size is too small for these objects", tiny_cost, sentences, remedies.larger_images()
    )


def _tiny_objects(evidence: Evidence) -> tuple[float, list[str]]:
    """Return what the tiny objects would gain if they scored as the next larger ones do, and that in sentences."""
    tiny, *others = evidence.bands
    if tiny.ap is None or tiny.objects < LEAST_OBJECTS:
        return 0, []
    share = tiny.objects / sum(band.objects for band in evidence.bands)
    sentences = [f"{evidence.scored.predictor.geometry}, {share:.0%} of the objects are under {TINY} px.".capitalize()]
    larger = next((band for band in others if band.objects >= LEAST_OBJECTS), None)
    if larger and larger.ap is not None:
        reference = larger.ap
        sentences.append(f"Their mAP50-95 is {tiny.ap:.3f}, against {larger.ap:.3f} for objects of {larger.name}.")
    else:  # a tiny box cannot be placed tightly, so its score at the loosest IoU is what a larger one may reach
        reference = evidence.scored.metrics.coco["AP50"]
        sentences.append(
            f"Their mAP50-95 is {tiny.ap:.3f}, though mAP50 is {reference:.3f}. Too few are larger to compare with."
        )
    return tiny.weight * (reference - tiny.ap), sentences


def _data(evidence: Evidence, remedies: Remedies) -> Finding | None:
    train = evidence.train
    if not train or train.gap < LEAST_COST:
        return None
    used = len(train.trained_on.dataset.splits["train"])
    has_unused_images = used < train.trained_on.available
    if train.gap_interval[0] <= 0 and not has_unused_images:
        return None
    split = evidence.scored.split
    sentences = [
        f"mAP50-95 is {train.train_ap:.3f} on the images that the model trained on, and {train.scored_ap:.3f} on "
        f"{split} (the gap's 95% interval: {span(*train.gap_interval)})."
    ]
    if has_unused_images:
        sentences.append(f"The run used only {used:,} of the {train.trained_on.available:,} training images.")
    else:
        sentences.append(f"The run had {counted(used, 'training image')}.")
    scored_classes = evidence.scored.matching.scored_classes
    rarest = scored_classes[np.argsort(train.label_counts[scored_classes], kind="stable")][:NAMED_AT_MOST]
    names = evidence.scored.dataset.names
    if rare := [
        f"{train.label_counts[each]} of {names[each]}" for each in rarest if train.label_counts[each] < FEW_LABELS
    ]:
        sentences.append(f"Labels are few: {listed(rare)}.")
    sentences.append(f"The same gap appears if the {split} images are of another kind than the training images.")
    is_own_dataset = train.trained_on.dataset.source == evidence.scored.dataset.source
    title = "Too few training images" if is_own_dataset else "Too few training images are like these"
    return Finding("data", title, train.gap, sentences, remedies.more_images())


def _epochs(evidence: Evidence, remedies: Remedies) -> Finding | None:
    progress = evidence.progress
    if not progress or not evidence.run or progress.rise < LEAST_COST:
        return None
    sentences = [
        f"mAP50-95 rose from {progress.mean(progress.earlier_epochs):.3f} in {_epoch_range(progress.earlier_epochs)} "
        f"to {progress.mean(progress.last_epochs):.3f} in {_epoch_range(progress.last_epochs)}."
    ]
    done = len(evidence.run.history)
    if done < evidence.run.settings.epochs:
        sentences.append(f"The run stopped after {done} of its {evidence.run.settings.epochs} epochs.")
    else:
        sentences.append("Part of such a rise comes from the falling learning rate, and a longer run may gain less.")
    return Finding("epochs", "The run was still improving", progress.rise, sentences, remedies.more_epochs())


def _epoch_range(epochs: list[int]) -> str:
    return f"epochs {epochs[0]} to {epochs[-1]}" if len(epochs) > 1 else f"epoch {epochs[0]}"


def _symptoms(evidence: Evidence, remedies: Remedies, causes: list[Finding]) -> Iterator[Finding]:
    """Yield a poor fit, and then the worst type of error and loose boxes, the costlier first."""
    errors = evidence.errors
    coco = evidence.scored.metrics.coco
    remedy = remedies.stronger_model()
    if poor_fit := _poor_fit(evidence, remedy):
        yield poor_fit
        remedy = remedies.more_epochs()

    worst = max(ERRORS, key=errors.__getitem__)
    title, subject = ERRORS[worst]
    sentence = f"mAP50 is {coco['AP50']:.3f}, and would be {errors[worst]:.3f} higher with no {subject}."
    by_loss = [(errors[worst], Finding("errors", title, None, [sentence], remedy))]

    sentences = [
        f"mAP is {coco['AP50']:.3f} at IoU 0.5, and {coco['AP75']:.3f} at IoU 0.75.",
        f"Boxes that miss even IoU 0.5 cost {errors['localisation']:.3f} of mAP50.",
    ]
    # More pixels do more for a box's fit than another loss, unless the objects are large already.
    could_grow = evidence.bands[-1].weight < MOSTLY_LARGE and all(cause.topic != "size" for cause in causes)
    remedy = remedies.larger_images() if could_grow else remedies.other_box_loss()
    looseness = max(coco["AP50"] - coco["AP"], errors["localisation"])
    by_loss.append((looseness, Finding("boxes", "Boxes fit loosely", None, sentences, remedy)))
    by_loss.sort(key=itemgetter(0), reverse=True)
    yield from (finding for loss, finding in by_loss if loss >= LEAST_ERROR)


def _poor_fit(evidence: Evidence, remedy: Remedy) -> Finding | None:
    if evidence.train is None:
        ap50 = evidence.scored.metrics.coco["AP50"]
        sentence = f"mAP50 is {ap50:.3f} on {evidence.scored.split}."
        return Finding("fit", "The model finds almost nothing", None, [sentence], remedy) if ap50 < LEAST_COST else None
    ap50 = evidence.train.metrics.coco["AP50"]
    if ap50 >= POOR_FIT or evidence.train.labels.mixups:
        return None
    sentence = f"mAP50 is only {ap50:.3f} on the images that the model trained on."
    return Finding("fit", "The model has not learnt its own training images", None, [sentence], remedy)
