"""Resolving each arm's run. What follows the machine, such as the batch size, is the same for all arms."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ioulab.checkpoints.checkpoint import Checkpoint, load_checkpoint
from ioulab.config.options.common import DEFAULT_MODEL
from ioulab.config.options.training import RunOptions
from ioulab.datasets.records import Dataset
from ioulab.errors import IoULabError
from ioulab.plugins import check_defined_in_files
from ioulab.study.arms import OWN_OPTIONS, Arm
from ioulab.system.concurrency import quietly
from ioulab.system.tables import listed
from ioulab.training import startup_log
from ioulab.training.auto_settings import choose_epochs
from ioulab.training.initial_weights import initial_network
from ioulab.training.inputs import RunInputs, TrainingData, dataset_digest
from ioulab.training.resolve import resolve_spec
from ioulab.training.spec import RunSpec, digest_of

log = logging.getLogger(__name__)
VALIDATIONS = 10  # per run, for its learning curve


def read_checkpoints(options: RunOptions, arms: Sequence[Arm]) -> dict[str, Checkpoint]:
    """Load each checkpoint that an arm starts from, by the path that its runs' settings hold."""
    checkpoints = {}
    for arm in arms:
        weights = arm.applied_to(options).weights
        if weights and str(weights.absolute()) not in checkpoints:
            with _naming(arm):
                checkpoints[str(weights.absolute())] = load_checkpoint(weights)
    return checkpoints


def resolve_arms(
    options: RunOptions, arms: Sequence[Arm], dataset: Dataset, checkpoints: dict[str, Checkpoint], device: torch.device
) -> list[RunSpec]:
    """Return each arm's spec. Whatever is wrong with an arm stops the study here, before it has a folder."""
    _log_idle_options(options, arms)
    resolved: dict[str, RunSpec] = {}  # most hyp keys change no setting, so such arms are resolved once
    specs = []
    for arm in arms:
        key = digest_of(arm.options, arm.hyp.loss.family.head, arm.hyp.recipe.recipe)
        if key not in resolved:
            run_options = _run_options(arm.applied_to(options))
            inputs = RunInputs(dataset, checkpoints.get(str(run_options.weights)))
            with _naming(arm):
                resolved[key] = resolve_spec(run_options, arm.hyp, inputs, device)
        spec = dataclasses.replace(resolved[key], hyp=resolved[key].fitted(arm.hyp, dataset))
        specs.append(spec)
    _check_default_model([arm.applied_to(options) for arm in arms], arms, specs)
    check_defined_in_files([file for spec in specs for file in spec.plugin_files], options.plugin)
    shared = _shared_settings(specs)
    digest = specs[0].digests.dataset or dataset_digest(dataset)
    return [
        dataclasses.replace(spec.with_settings(**shared), digests=dataclasses.replace(spec.digests, dataset=digest))
        for spec in specs
    ]


def try_first_runs(
    arms: Sequence[Arm], specs: Sequence[RunSpec], dataset: Dataset, checkpoints: dict[str, Checkpoint]
) -> None:
    """Build each distinct network as its run will, so that its errors and warnings come once."""
    tried = set()
    warned_geometries = set()
    for arm, spec in zip(arms, specs, strict=True):
        settings = spec.settings
        key = digest_of(spec.model.document, spec.hyp.loss.family.head, settings.weights, settings.imgsz, settings.tile)
        if key in tried:
            continue
        tried.add(key)
        inputs = RunInputs(dataset, checkpoints.get(settings.weights))
        data = TrainingData.build(spec, inputs)
        with _naming(arm), quietly(logging.WARNING):
            network = initial_network(spec, inputs, data)
        startup_log.log_model(spec, network)
        if settings.geometry not in warned_geometries:
            warned_geometries.add(settings.geometry)
            startup_log.warn_of_small_boxes(data.train_images)


def _run_options(options: RunOptions) -> RunOptions:
    """Return the options with a study's own defaults, where they are not those of a single run."""
    defaults = {
        "patience": 0,  # stopping early would flatter a run, as picking its best epoch does
        "val_period": 1 if options.patience else math.ceil(choose_epochs(options) / VALIDATIONS),
    }
    changes: dict[str, Any] = {key: value for key, value in defaults.items() if getattr(options, key) is None}
    weights: Path | None = options.weights.absolute() if options.weights else None  # a job may start in another folder
    return dataclasses.replace(options, noplots=True, weights=weights, **changes)


def _check_default_model(options: Sequence[RunOptions], arms: Sequence[Arm], specs: Sequence[RunSpec]) -> None:
    """Refuse to set the default model from scratch against another's checkpoint: the gap would pass for pretraining."""
    unnamed = [(own, arm, spec) for own, arm, spec in zip(options, arms, specs, strict=True) if not own.cfg]
    scratch = next(((arm, spec) for own, arm, spec in unnamed if not own.weights), None)
    for own, _, spec in unnamed:
        if scratch and own.weights and spec.model.body != scratch[1].model.body:
            raise IoULabError(
                f"arm '{scratch[0].name}' has no weights and no cfg, so it would train {DEFAULT_MODEL}, which is not "
                f"the network of {own.weights}. Name its model with --cfg, or with cfg in that arm."
            )


def _shared_settings(specs: Sequence[RunSpec]) -> dict[str, Any]:
    """Return the settings that suit every arm, where each arm alone might get others."""
    settings = [spec.settings for spec in specs]
    caches = {own.cache for own in settings}
    return {
        "batch_size": min(own.batch_size for own in settings),
        "cache": caches.pop() if len(caches) == 1 else "ram",  # the GPU has no room for some arm's images
        "compile": all(own.compile for own in settings),
    }


def _log_idle_options(options: RunOptions, arms: Sequence[Arm]) -> None:
    idle = [f"--{key}" for key in OWN_OPTIONS if key in options.given() and all(key in arm.options for arm in arms)]
    if idle:
        log.info("Without effect, as each arm has its own: %s", listed(idle).replace("_", "-"))


@contextlib.contextmanager
def _naming(arm: Arm) -> Iterator[None]:
    """Put the arm's name before an error, if the cause may be an option of its own."""
    try:
        yield
    except IoULabError as error:
        if not arm.options:
            raise
        raise IoULabError(f"arm '{arm.name}': {error}") from None
