"""What a reader must know before trusting a diagnosis' figures."""

from collections.abc import Iterator

from ioulab.audit.opinion import LEAST_CONFIDENCE
from ioulab.datasets.leaks import note_leaks
from ioulab.datasets.loading import read_dataset_config
from ioulab.datasets.scan_report import ScanReport
from ioulab.diagnosis.evidence import SAMPLE, Evidence
from ioulab.diagnosis.training_run import TrainedOn
from ioulab.evaluation.result import Scored

FEW_IMAGES = 30


def caveats_of(evidence: Evidence) -> Iterator[str]:
    """Yield a sentence or two on each doubt. Those on images that the model may have trained on come first."""
    scored = evidence.scored
    if evidence.train:
        yield from _on_training_data(scored, evidence.train.trained_on)
    elif not scored.dataset.held_out and scored.split not in read_dataset_config(scored.dataset.source).splits:
        yield "The dataset has no val split, so its train split was scored. If the model saw that, scores are too high."
    yield from scored.dataset.warnings
    image_count = len(scored.matching.records)
    if image_count < FEW_IMAGES:
        yield f"The {scored.split} split has only {image_count} images, so chance moves every figure a lot."
    if (confidence := scored.predictor.nms_config.confidence) > LEAST_CONFIDENCE:
        yield f"Detections below --conf {confidence:g} were dropped, so objects seem missed that are only uncertain."
    if image_count > SAMPLE:
        yield f"The gap to train, the other image sizes and the labels were measured on {SAMPLE} {scored.split} images."
    yield from evidence.unmeasured


def _on_training_data(scored: Scored, trained_on: TrainedOn) -> Iterator[str]:
    train = trained_on.dataset.splits["train"]
    if trained_on.dataset.source != scored.dataset.source:  # the scan has compared only the splits of one dataset
        leaks = ScanReport()
        note_leaks({"train": train, scored.split: scored.matching.records}, leaks)
        yield from leaks.summary()
        yield f"The train figures and the studies are on the run's own dataset, {trained_on.dataset.source}."
    if trained_on.has_changed:
        yield "The dataset has changed since training, so its splits may not be those that the model saw."
    elif trained_on.has_changed is None:
        yield "Without the run's last.pt, it is not known whether the dataset has changed since training."
    if len(train) > SAMPLE:
        yield f"The figures of the train split come from {SAMPLE} of its images."
