"""The measurements on which a diagnosis rests. Those that run the model again take a sample of a large split."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress

import numpy as np

from ioulab.datasets.classes import SINGLE_CLASS, as_single_class, same_classes
from ioulab.datasets.fraction import with_fraction
from ioulab.datasets.records import Dataset, Record, counted_objects
from ioulab.diagnosis.label_signal import LabelSignal, label_signal
from ioulab.diagnosis.sizes import ImageSizes, SizeBand, other_image_sizes, size_bands
from ioulab.diagnosis.training_run import NoEvidenceError, TrainedOn, TrainingRun
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import Metrics, measure
from ioulab.evaluation.predictions import match_split
from ioulab.evaluation.resampling import interval, resampled_ap
from ioulab.evaluation.result import Scored
from ioulab.evaluation.scored_split import image_workers
from ioulab.inference.predictor import Predictor
from ioulab.utils.boxes import Floats, Ints

SAMPLE = 500  # images of a split


@dataclass(frozen=True)
class TrainFit:
    """Holds the score on images that the model trained on, and how far the scored split lies below it."""

    trained_on: TrainedOn
    metrics: Metrics  # with the scored dataset's classes
    label_counts: Ints  # of each class, in all the images that the run used
    train_ap: float  # this and the next are over the classes that both splits have
    scored_ap: float
    gap_interval: tuple[float, float]  # from resampling the images of both
    labels: LabelSignal

    @property
    def gap(self) -> float:
        """Return the mAP50-95 that is lost on images that the model has not trained on."""
        return self.train_ap - self.scored_ap


@dataclass(frozen=True)
class Progress:
    """Holds a run's mAP50-95 by epoch, and its mean in the last quarter of the run and in the quarter before."""

    curve: dict[int, float]
    earlier_epochs: list[int]
    last_epochs: list[int]

    @classmethod
    def of(cls, run: TrainingRun) -> Progress:
        """Read the run's progress, or raise `NoEvidenceError`."""
        curve = run.learning_curve()
        if not run.history:
            raise NoEvidenceError("the run's last.pt is not beside this checkpoint")
        if len(curve) < 2:
            raise NoEvidenceError("the run was validated only once")
        epochs = list(curve)
        quarter = max(round(len(epochs) / 4), 1)
        return cls(curve, epochs[-2 * quarter : -quarter], epochs[-quarter:])

    def mean(self, epochs: list[int]) -> float:
        """Return the mean mAP50-95 of those epochs."""
        return float(np.mean([self.curve[epoch] for epoch in epochs]))

    @property
    def rise(self) -> float:
        """Return what the last quarter gained on the one before."""
        return self.mean(self.last_epochs) - self.mean(self.earlier_epochs)


@dataclass
class Evidence:
    """Holds all that was measured. What could not be is None, and has a sentence in `unmeasured`."""

    scored: Scored
    errors: dict[str, float]  # the mAP50 that each type of error costs
    bands: list[SizeBand]
    labels: LabelSignal  # on the sample of the scored split
    image_sizes: ImageSizes | None = None
    run: TrainingRun | None = None
    train: TrainFit | None = None
    progress: Progress | None = None
    unmeasured: list[str] = dataclasses.field(default_factory=list)

    def classes_worst_first(self) -> list[int]:
        """Return the ids of the classes that have objects in the scored split, by their mAP50-95."""
        classes = self.scored.metrics.classes
        return sorted(self.scored.matching.scored_classes.tolist(), key=lambda class_id: classes[class_id].AP or 0)

    @contextmanager
    def measuring(self, subject: str) -> Iterator[None]:
        """If the block finds that it cannot measure that, note why."""
        try:
            yield
        except NoEvidenceError as reason:
            self.unmeasured.append(f"Not measured: {subject}, as {reason}.")


def gather_evidence(scored: Scored) -> Evidence:
    """Measure a model that has just been scored."""
    whole = scored.matching
    records = _sample(scored.dataset, scored.split)
    sample = whole if len(records) == len(whole.records) else _part_of(whole, records)
    evidence = Evidence(scored, whole.error_costs(), size_bands(whole, scored.predictor), label_signal(sample))
    with evidence.measuring("other image sizes"):
        evidence.image_sizes = other_image_sizes(sample, scored.predictor, lambda other: _match(scored, other, records))
    with evidence.measuring("the score on the training images, and whether the run was still improving"):
        evidence.run = TrainingRun.of(scored.model)
    if evidence.run:
        with evidence.measuring("the score on the training images"):
            evidence.train = _train_fit(scored, sample, evidence.run.data(scored.dataset.source))
        with evidence.measuring("whether the run was still improving"):
            evidence.progress = Progress.of(evidence.run)
    return evidence


def _sample(dataset: Dataset, split: str) -> list[Record]:
    """Return at most `SAMPLE` of the split's images, each once. They are always the same, and one has an object."""
    records = list({record.path: record for record in dataset.splits[split]}.values())
    as_train = dataclasses.replace(dataset, splits={"train": records})
    return with_fraction(as_train, min(SAMPLE / len(records), 1), seed=0).splits["train"]


def _part_of(matching: Matching, records: list[Record]) -> Matching:
    by_path = {record.path: found for record, found in zip(matching.records, matching.image_detections, strict=True)}
    image_detections = [by_path[record.path] for record in records]
    return Matching(records, image_detections, matching.class_count, matching.detection_limit)


def _match(scored: Scored, predictor: Predictor, records: list[Record]) -> Matching:
    dataset = dataclasses.replace(scored.dataset, splits={"sample": records})
    options = scored.options
    return match_split(predictor, dataset, "sample", scored.class_map, options.batch_size, image_workers(options))


def _train_fit(scored: Scored, sample: Matching, trained_on: TrainedOn) -> TrainFit:
    names = scored.dataset.names
    dataset = _with_classes(trained_on.dataset, names)
    _, _, classes = counted_objects(dataset.splits["train"])
    records = _sample(dataset, "train")
    shared = np.intersect1d(counted_objects(records)[2], sample.scored_classes)
    if not len(shared):
        raise NoEvidenceError("they have none of the classes that are scored")
    train = _match(scored, scored.predictor, records)
    train_ap, train_resampled = _ap_over(train, shared)
    scored_ap, scored_resampled = _ap_over(sample, shared)
    # Both splits get the same draws, which the reversal makes independent.
    bounds = interval(train_resampled[::-1] - scored_resampled)
    label_counts = np.bincount(classes, minlength=len(names))
    return TrainFit(trained_on, measure(train, names), label_counts, train_ap, scored_ap, bounds, label_signal(train))


def _with_classes(dataset: Dataset, names: tuple[str, ...]) -> Dataset:
    """Return the train split with the class ids of those names. Objects of other classes are dropped."""
    if dataset.names == names:
        return dataset
    if names == SINGLE_CLASS:
        return as_single_class(dataset)
    class_map = same_classes(dataset.names, names)
    new_ids = np.array([class_map.get(class_id, -1) for class_id in range(len(dataset.names))])
    records = []
    for record in dataset.splits["train"]:
        classes = new_ids[record.classes]
        kept = {column: getattr(record, column)[classes >= 0] for column in ("boxes", "ignored", "crowds", "areas")}
        records.append(dataclasses.replace(record, classes=classes[classes >= 0], **kept))
    return dataclasses.replace(dataset, names=names, splits={"train": records})


def _ap_over(matching: Matching, classes: Ints) -> tuple[float, Floats]:
    """Return the mAP50-95 over those classes, and its value on each resample of the images."""
    is_wanted = np.isin(matching.scored_classes, classes)
    rankings = list(compress(matching.rankings(), is_wanted))
    return float(matching.precision[..., is_wanted].mean()), resampled_ap(rankings)
