"""A detector's classes, as --data names them and --classes picks them."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ioulab.checkpoints.metadata import ModelMeta
from ioulab.datasets.classes import is_numbered
from ioulab.datasets.loading import describe, load_dataset
from ioulab.errors import IoULabError, suggestion
from ioulab.system.files import locate

log = logging.getLogger(__name__)


def class_names(model: ModelMeta, data: Path | None) -> tuple[str, ...]:
    if data is None:
        return model.names
    if not is_numbered(model.names):
        locate(data, "dataset")
        log.info("The model names its own classes, so --data does not.")
        return model.names
    names = describe(data).names or load_dataset(data, ("val",)).names
    if len(names) != len(model.names):
        raise IoULabError(f"--data {data} has {len(names)} classes, and the model {len(model.names)}.")
    return names


def class_number(written: str, names: Sequence[str]) -> int:
    if written.isdecimal() and int(written) < len(names):
        return int(written)
    if written in names:
        return names.index(written)
    listing = ", ".join(f"{number} {name}" for number, name in enumerate(names))
    raise IoULabError(f"--classes: the model has no class '{written}'.{suggestion(written, names)} It has: {listing}.")
