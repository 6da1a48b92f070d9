"""One run of a study: training it, and scoring its last epoch."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ioulab.datasets.image_cache import ImageCache
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.metrics import measure
from ioulab.evaluation.predictions import match_split
from ioulab.evaluation.views import MIRRORED_VIEWS, SHIFTED_VIEWS, View, ViewPredictor
from ioulab.inference.predictor import Predictor
from ioulab.study.code import Code, changed_input
from ioulab.study.score import Score
from ioulab.study.shared_inputs import TestSplit
from ioulab.study.worker import TUNING, Worker
from ioulab.training.auto_settings import ram_cache_limit
from ioulab.training.run import Run
from ioulab.training.spec import RunSpec
from ioulab.training.trainer import DivergedError

TEST_CACHE_SHARE = 0.1  # of the memory for images, since other workers score at the same time


@dataclass(frozen=True)
class RunTask:
    """Trains what is left of a run, and scores its last epoch. Performing it again does no harm."""

    arm: str  # its name
    label: str
    spec: RunSpec
    code: Code
    folder: Path
    split: str
    score_file: Path

    def __call__(self, worker: Worker) -> None:
        run = worker.open_run(self.spec, self.folder, is_tuning=self.split == TUNING)
        if not run.was_finished:  # one that is only scored again keeps the record of the code that trained it
            self.code.write(self.folder)
        try:
            with run.session():
                for _ in run.epochs():
                    pass
                score = _score(run, worker.shared.test_split if self.split == "test" else None)
        except DivergedError:
            score = Score(run.history.rows)
        if image := worker.shared.changed_image():
            shutil.rmtree(self.folder)  # the run may have trained on it
            raise changed_input(image)
        score.write(self.score_file)


def _score(run: Run, test_split: TestSplit | None) -> Score:
    """Score the run on the test split if it is given, or else on val: first as val.py does, and then on each view."""
    settings = run.settings
    network = run.trainer.ema.network
    if test_split:
        split = "test"
        dataset = test_split.dataset
        classes = test_split.classes
        images = ImageCache(dataset.splits[split], settings.geometry, "ram", room=ram_cache_limit() * TEST_CACHE_SHARE)
    else:
        split = "val"
        dataset = run.data.dataset
        classes = {class_id: class_id for class_id in range(len(dataset.names))}
        images = run.data.val_images
    predictor = run.validator.predictor(network, tuple(classes))

    def match(predictor: Predictor) -> Matching:
        return match_split(predictor, dataset, split, classes, None, settings.workers, images)

    def ap_on(views: Sequence[View]) -> list[float]:
        return [match(ViewPredictor.of(predictor, view)).coco_metrics()["AP"] for view in views]

    matching = run.latest_validation.matching if run.latest_validation and not test_split else match(predictor)
    score = Score.of(run.history.rows, matching, measure(matching, dataset.names))
    mirrored = ap_on(MIRRORED_VIEWS) if run.spec.hyp.augment.fliplr else []
    return dataclasses.replace(score, shifted=ap_on(SHIFTED_VIEWS), mirrored=mirrored)
