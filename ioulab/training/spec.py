"""The resolved, immutable description of a run. A run starts from it, saves it, and is identified by it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from ioulab.config.hyp import Hyp
from ioulab.datasets.fraction import images_in_fraction
from ioulab.datasets.image_cache import Cache
from ioulab.datasets.records import Dataset
from ioulab.imaging.letterbox import InputGeometry
from ioulab.models.spec import ModelSpec
from ioulab.plugins import block_plugins, loss_plugins

MULTI_SCALE = (0.5, 1.5)


@dataclass(frozen=True)
class Role:
    """What a setting means for resuming a run, and for reusing it in a study."""

    decides: bool | Callable[[RunSettings], object]  # the result; or a function that gives the part of it that does
    may_change: bool = False  # on resume
    follows_machine: bool = False  # unless the user gives it, so a study keeps the value that it began with
    stored_as: str | None = None  # its key in opt.yaml and in checkpoints, if that is not its name
    is_in_every_key: bool = True  # or only where it is not its default, so that stored runs keep their keys


def _field(default: Any = MISSING, **role: Any) -> Any:
    return dataclasses.field(default=default, metadata={"role": Role(**role)})


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """A run's settings, with nothing left automatic. Most have the meaning of the option of their name.

    A field that is added needs a default, which is what the checkpoints of earlier releases resume with.
    """

    # Where the inputs lie and how the dataset was filtered decide nothing. What was read does: see `Digests`.
    data: str = _field(decides=False, may_change=True)
    cfg: str = _field(decides=False)
    weights: str = _field(decides=False)
    single_cls: bool = _field(decides=False)
    skip_bad: bool = _field(decides=False)
    ungrouped_split: bool = _field(False, decides=False, follows_machine=True)  # in a study that began before 0.3.0

    epochs: int = _field(decides=True)
    imgsz: int = _field(decides=True)
    tile: int = _field(decides=True)  # 0 for none
    fraction: float = _field(1.0, decides=True, is_in_every_key=False)
    batch_size: int = _field(decides=True, follows_machine=True)
    seed: int = _field(decides=True)
    rect: bool = _field(decides=True)
    multi_scale: bool = _field(decides=True)
    noautoanchor: bool = _field(decides=True)
    frozen_layers: tuple[int, ...] = _field(decides=True, stored_as="frozen_rows")
    # In fine-tuning: the layers that get no weights, and whether others hold linear or depthwise weights to spare.
    new_layers: tuple[int, ...] = _field(decides=True, stored_as="new_rows")
    spares_pretrained: bool = _field(False, decides=True)
    # In fine-tuning: whether each level of the head gets weights. It follows from the weights, the model and the loss
    # family, which the runs of a study need not share, so it is set as the run starts.
    loaded_levels: tuple[bool, ...] = _field((), decides=False)

    # Validation decides a result only where it can stop the run.
    patience: int = _field(decides=True, may_change=True)
    noval: bool = _field(decides=lambda settings: settings.patience and settings.noval)
    val_period: int = _field(1, decides=lambda settings: settings.patience and settings.val_period, may_change=True)

    device: str = _field(decides=lambda settings: settings.device.partition(":")[0], may_change=True)
    device_was_given: bool = _field(True, decides=False, may_change=True)  # or a resumed run takes the fastest
    precision: str = _field(decides=True, may_change=True, follows_machine=True)
    compile: bool = _field(decides=True, may_change=True, follows_machine=True)
    threads: int = _field(decides=True, may_change=True, follows_machine=True)
    # The torch renderer, which a cache on the device brings, rounds otherwise than OpenCV's.
    cache: Cache = _field(decides=lambda settings: settings.cache == "device", may_change=True, follows_machine=True)
    workers: int = _field(decides=False, may_change=True)
    world_size: int = _field(1, decides=True, may_change=True, stored_as="ranks")
    sync_bn: bool = _field(False, decides=True, may_change=True)

    name: str = _field("", decides=False)  # as --name gave it; the run's folder may have a number after it
    nosave: bool = _field(decides=False, may_change=True)
    noplots: bool = _field(decides=False, may_change=True)
    save_period: int = _field(decides=False, may_change=True)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> RunSettings:
        """Read what `to_dict` wrote, in this release or an earlier one."""
        names = {role.stored_as or name: name for name, role in ROLES.items()}
        values: dict[str, Any] = {
            names[key]: tuple(value) if isinstance(value, list) else value for key, value in stored.items()
        }
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as opt.yaml and checkpoints hold them."""
        values = {role.stored_as or name: getattr(self, name) for name, role in ROLES.items()}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}

    def deciding(self) -> dict[str, object]:
        """Return all of these settings that decides the run's result."""
        values = {}
        for name, role in ROLES.items():
            if not role.is_in_every_key and getattr(self, name) == getattr(RunSettings, name):
                continue
            if callable(role.decides):
                values[name] = role.decides(self)
            elif role.decides:
                values[name] = getattr(self, name)
        return values

    def validates(self, epoch: int) -> bool:
        """Tell whether the run validates after that epoch, which counts from 0."""
        if epoch == self.epochs - 1:
            return True
        return not self.noval and (epoch + 1) % self.val_period == 0

    @property
    def geometry(self) -> InputGeometry:
        """Return how an image is fitted to the network's input."""
        return InputGeometry.square(self.imgsz, self.tile)


ROLES: dict[str, Role] = {field.name: field.metadata["role"] for field in dataclasses.fields(RunSettings)}


@dataclass(frozen=True)
class Digests:
    """Digests of the files that a run reads."""

    labels: str  # with the images' names and sizes, so it is quick to make
    dataset: str | None = None  # with the images' bytes too; a large run reads those only after its first epoch
    weights: str = ""


@dataclass(frozen=True)
class RunSpec:
    """All that a run is: its hyp, its settings, its model and the digests of its inputs."""

    hyp: Hyp  # with the defaults that suit this run
    settings: RunSettings
    model: ModelSpec
    stride: int  # the network's largest
    head_strides: tuple[int, ...]
    digests: Digests
    plugins: tuple[Path, ...] = ()

    @property
    def key(self) -> str:
        """Return the digest of all that decides the run's result, except the code that trains it."""
        assert self.digests.dataset is not None
        digests = dataclasses.asdict(self.digests)
        return digest_of(self.hyp.to_dict(), self.settings.deciding(), self.model.document, digests)

    @property
    def plugin_files(self) -> list[str]:
        """Return the names of the files that define the run's own blocks and box losses."""
        return [*block_plugins(self.model), *loss_plugins(self.hyp.loss)]

    @property
    def is_pretrained(self) -> bool:
        """Tell whether the run fine-tunes a checkpoint or a pretrained backbone."""
        return bool(self.settings.weights) or self.model.has_pretrained_backbone

    def fitted(self, hyp: Hyp, dataset: Dataset) -> Hyp:
        """Return another hyp with the defaults that suit a run of this length on that dataset."""
        images = images_in_fraction(dataset, self.settings.fraction)
        return hyp.fitted(self.settings.epochs, images, self.is_pretrained)

    def with_settings(self, **changes: Any) -> RunSpec:
        """Return the same run with those settings changed."""
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))

    def with_hyp(self, hyp: Hyp, seed: int) -> RunSpec:
        """Return another run of the same study: one with that fitted hyp and that seed."""
        return dataclasses.replace(self.with_settings(seed=seed), hyp=hyp)


def digest_of(*values: object) -> str:
    """Return a digest of plain values that is short enough for a folder's name."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]
