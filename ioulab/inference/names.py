"""A detector's classes, as --data names them and --classes picks them."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ioulab.checkpoints.metadata import ModelMeta
from ioulab.datasets.classes import is_numbered
from ioulab.datasets.loading import load_dataset, read_dataset_config
from ioulab.errors import IoULabError, suggestion
from ioulab.system.files import locate

log = logging.getLogger(__name__)


def class_names(meta: ModelMeta, data: Path | None) -> tuple[str, ...]:
    """Return the model's class names. A model whose classes are only numbered takes the names of --data."""
    if data is None:
        return meta.names
    if not is_numbered(meta.names):
        locate(data, "dataset")
        log.info("The model names its own classes, so the names in --data are not used.")
        return meta.names
    names = read_dataset_config(data).names or load_dataset(data, ("val",), reports_leaks=False).names
    if len(names) != len(meta.names):
        raise IoULabError(f"--data {data} has {len(names)} classes, and the model {len(meta.names)}.")
    return names


def parse_class(written: str, names: Sequence[str]) -> int:
    """Return the id of a class that --classes gives by its id or its name."""
    if written.isdecimal() and int(written) < len(names):
        return int(written)
    if written in names:
        return names.index(written)
    listing = ", ".join(f"{class_id} {name}" for class_id, name in enumerate(names))
    raise IoULabError(f"--classes: the model has no class '{written}'.{suggestion(written, names)} It has: {listing}.")
