"""Choosing and reading the images that val scores."""

import dataclasses
import logging
from pathlib import Path

from ioulab.config.options.validation import ValOptions
from ioulab.datasets.held_out import with_unseen_val
from ioulab.datasets.loading import load_dataset, read_dataset_config
from ioulab.datasets.records import Dataset
from ioulab.errors import IoULabError
from ioulab.inference.loading import LoadedModel
from ioulab.system.concurrency import default_workers

log = logging.getLogger(__name__)


def load_split(options: ValOptions, models: list[LoadedModel]) -> Dataset:
    """Load the images to score. A dataset with no val split is scored whole, unless a model was trained on it."""
    split = options.split

    def divide(dataset: Dataset) -> Dataset:
        if divided := with_unseen_val(dataset, [model.trained() for model in models]):
            return divided
        images = dataset.splits["train"]
        if "test" in read_dataset_config(dataset.source).splits:
            log.warning(
                "The dataset has no val split, so the %d images of its train split are scored. If the model was "
                "trained on those, its scores are too high: add --task test.",
                len(images),
            )
        else:
            log.info("The dataset has no val split, so all its %d images are scored.", len(images))
        return dataclasses.replace(dataset, splits={split: images})

    return load_dataset(options.data or _training_data(models), (split,), options.skip_bad, divide)


def image_workers(options: ValOptions) -> int:
    """Return the number of threads that read the images."""
    return default_workers() if options.workers is None else options.workers


def _training_data(models: list[LoadedModel]) -> Path:
    """Return the dataset that all the models were trained on."""
    if not models:
        raise IoULabError("give --data: a predictions.json does not name its dataset.")
    data, *others = (model.training_data() for model in models)
    if data is None or not data.exists() or any(other != data for other in others):
        raise IoULabError("give --data: the training dataset is not on this machine, or differs between the models.")
    log.info("No --data: using the training run's %s", data)
    return data
