"""The commands as Python functions. A keyword is a flag's name with '_' for '-'. Bad input raises IoULabError."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from ioulab.config.options.exporting import ExportOptions
from ioulab.config.options.inference import DetectorOptions
from ioulab.config.options.training import LATEST, CompareOptions, TrainOptions
from ioulab.config.options.validation import ValOptions
from ioulab.errors import IoULabError, memory_advice
from ioulab.schema import from_keywords
from ioulab.system.printing import printed_in_notebook
from ioulab.system.shell import module_command

if TYPE_CHECKING:
    from ioulab.evaluation.result import Validation
    from ioulab.inference.detector import Detector
    from ioulab.study.report.result import StudyResult
    from ioulab.training.run import TrainResult

FileName = str | os.PathLike[str]


def load(weights: FileName | None = None, **options: Any) -> Detector:
    """Load a detector from a checkpoint or an export. It takes detect.py's options, such as `imgsz` and `conf`."""
    from ioulab.inference.detector import Detector

    with printed_in_notebook():
        return Detector(from_keywords(DetectorOptions, {"weights": weights, **options}))


def train(*, on_epoch: Callable[[dict[str, float]], object] | None = None, **options: Any) -> TrainResult:
    """Train a detector, as train.py does.

    `hyp` may be a dict. `on_epoch` is called with each row of results.csv once that epoch is saved.
    """
    from ioulab.training.ddp import needs_launching, process_group
    from ioulab.training.job import open_run

    checked = from_keywords(TrainOptions, _with_resume(options))
    if checked.evolve or needs_launching(checked.device):
        raise IoULabError("evolve, or a list of devices, needs several processes. Use the train command.")
    with printed_in_notebook(), memory_advice(checked), process_group(checked.device) as dist:
        return open_run(checked, dist).train(on_epoch)


def compare(*, on_run: Callable[[dict[str, Any]], object] | None = None, **options: Any) -> StudyResult:
    """Run a study, as compare.py does.

    `vary` and `arms` may be dicts. `on_run` is called with each run's arm, seed and scores once it has them.
    """
    from ioulab.study.compare import Study
    from ioulab.study.definition import define_study

    checked = from_keywords(CompareOptions, _with_resume(options))
    with printed_in_notebook(), memory_advice(checked):
        definition = define_study(checked)
        return Study(definition).run(lambda repeating: f"ioulab.compare(**{repeating.given()})", on_run)


def export(weights: FileName | None = None, **options: Any) -> list[Path]:
    """Export a checkpoint, as export.py does. Return the paths that were written, in the order of `include`."""
    from ioulab.exporting.job import run_export

    checked = from_keywords(ExportOptions, {"weights": weights, **options})
    with printed_in_notebook(), memory_advice(checked):
        return run_export(checked)


def _with_resume(options: dict[str, Any]) -> dict[str, Any]:
    """Read `resume=True` as the latest run, and `resume=False` as no run."""
    resume = options.get("resume")
    if not isinstance(resume, bool):
        return options
    return options | {"resume": LATEST if resume else None}


@overload
def val(weights: FileName | None = None, **options: Any) -> Validation: ...
@overload
def val(weights: list[Any] | tuple[Any, ...], **options: Any) -> list[Validation]: ...
def val(weights: Any = None, **options: Any) -> Validation | list[Validation]:
    """Score a checkpoint or an export, as val.py does. A list of them gives a list of results."""
    from ioulab.evaluation.job import run_validation

    checked = from_keywords(ValOptions, {"weights": weights, **options})
    with printed_in_notebook(), memory_advice(checked):
        if checked.report:
            from ioulab.diagnosis.job import run_diagnosis

            results = run_diagnosis(checked, module_command)
        else:
            results = run_validation(checked)
    return results if isinstance(weights, list | tuple) else results[0]
