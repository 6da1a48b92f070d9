"""Each arm's resolved options and hyp keys as plain values, by which arms are told apart."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ioulab.datasets.records import Dataset
from ioulab.models.spec import ModelSpec
from ioulab.study.arms import OWN_OPTIONS, names_told_apart
from ioulab.system.files import unique_names
from ioulab.system.tables import counted
from ioulab.training.spec import RunSpec

ArmValues = dict[str, Any]  # an arm's value for each option that it may set, and for each hyp key that it reads
SCRATCH = "none"  # the value of `weights` for an arm that has none


def arm_values(specs: Sequence[RunSpec], dataset: Dataset) -> list[ArmValues]:
    """Return each arm's values. Files go by their content, so that one model has one name however it was given.

    A hyp default that follows a run's length or its start is no change of its own. So a key that no arm writes has
    the value that it would have in the first arm's run.
    """
    networks = [_network(spec.model) for spec in specs]
    models = _names_by_content(networks, [Path(spec.settings.cfg) for spec in specs])
    checkpoints = [spec.digests.weights for spec in specs]
    weights = _names_by_content(checkpoints, [Path(spec.settings.weights or SCRATCH) for spec in specs])
    written = {key for spec in specs for key in spec.hyp.written}
    all_values = []
    for spec, model, checkpoint in zip(specs, models, weights, strict=True):
        resolved = vars(spec.settings) | {"cfg": model, "weights": checkpoint}
        resolved["freeze"] = _spelt_layers(spec.settings.frozen_layers)
        options = {key: resolved[key] for key in OWN_OPTIONS}
        own = {key: value for key, value in spec.hyp.to_dict().items() if key in written}
        all_values.append(options | specs[0].fitted(spec.hyp, dataset).to_dict() | own)
    return all_values


def training_length(specs: Sequence[RunSpec]) -> str:
    """Spell the arms' epochs and image sizes, as in '30 epochs at 320 px or at 640 px'."""
    epochs = sorted({spec.settings.epochs for spec in specs})
    counts = [*(f"{count:,}" for count in epochs[:-1]), counted(epochs[-1], "epoch")]
    geometries = dict.fromkeys(spec.settings.geometry for spec in specs)
    sizes = [f"on {geometry}" if geometry.tile else str(geometry) for geometry in geometries]
    return f"{' or '.join(counts)} {' or '.join(sizes)}"


def _network(model: ModelSpec) -> str:
    head = model.layers[-1]
    settings = dataclasses.replace(model.settings, nc=1)  # the dataset gives the classes
    return repr((model.body, head.sources, model.is_anchor_free, model.anchors, settings))


def _names_by_content(contents: Sequence[str], files: Sequence[Path]) -> list[str]:
    first_files: dict[str, Path] = {}
    for content, file in zip(contents, files, strict=True):
        if content not in first_files or (first_files[content].suffix == ".pt" and file.suffix != ".pt"):
            first_files[content] = file  # a yaml names a model better than a checkpoint does
    distinct = list(first_files.values())
    names = unique_names(names_told_apart(distinct, [file.name for file in distinct]))
    name_of = dict(zip(first_files, names, strict=True))
    return [name_of[content] for content in contents]


def _spelt_layers(layers: tuple[int, ...]) -> int | str:
    """Return frozen layers as --freeze takes them."""
    return len(layers) if layers == tuple(range(len(layers))) else " ".join(map(str, layers))
