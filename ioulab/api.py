"""The commands, from Python. Keywords are the flags' names with '_' for '-'. Bad input raises IoULabError."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from ioulab.errors import memory_advice
from ioulab.options import LATEST, DetectorOptions, TrainOptions, ValOptions
from ioulab.schema import from_keywords

if TYPE_CHECKING:
    from ioulab.evaluation.job import Validation
    from ioulab.inference.detector import Detector
    from ioulab.training.job import TrainResult

FileName = str | os.PathLike[str]


def load(weights: FileName | None = None, **options: Any) -> Detector:
    """A detector from a checkpoint, with detect.py's options for size, thresholds, classes, tiles and device."""
    from ioulab.inference.detector import Detector

    return Detector(from_keywords(DetectorOptions, {"weights": weights, **options}))


def train(*, on_epoch: Callable[[dict[str, float]], object] | None = None, **options: Any) -> TrainResult:
    """As train.py. `hyp` may be a dict, and `on_epoch` is given each row of results.csv once that epoch is saved."""
    from ioulab.training.job import open_run

    if isinstance(options.get("resume"), bool):
        options["resume"] = LATEST if options["resume"] else None
    with memory_advice():
        return open_run(from_keywords(TrainOptions, options)).train(on_epoch)


@overload
def val(weights: FileName | None = None, **options: Any) -> Validation: ...
@overload
def val(weights: list[Any] | tuple[Any, ...], **options: Any) -> list[Validation]: ...
def val(weights: Any = None, **options: Any) -> Validation | list[Validation]:
    """As val.py. A list of checkpoints gives a list of results."""
    from ioulab.evaluation.job import run_validation

    with memory_advice():
        results = run_validation(from_keywords(ValOptions, {"weights": weights, **options}))
    return results if isinstance(weights, list | tuple) else results[0]
