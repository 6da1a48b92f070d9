"""Hyp files: what a run trains, and how. A file holds only what differs from the defaults, and what it holds wins."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ioulab.errors import SettingError, suggestion
from ioulab.schema import Settings, entries, pick, setting
from ioulab.system.files import locate
from ioulab.system.yaml_files import NOTHING, read_yaml
from ioulab.utils.loss_settings import LossSettings

OptimizerName = Literal["Muon", "SGD", "Adam", "AdamW"]


@dataclass(frozen=True)
class RecipeSettings(Settings):
    """Optimiser and schedule. The defaults are `recipe: fast`."""

    recipe: Literal["fast", "yolov5"] = setting("fast", "picks the defaults of the keys below")
    optimizer: OptimizerName = setting("Muon", "Muon trains the kernels, and AdamW beside it trains the rest")
    lr0: float = setting(0.02, "the optimiser's peak learning rate", above=0)
    lrf: float = setting(0.0, "the final rate, as a share of lr0", least=0)
    adamw_lr0: float = setting(0.01, "the peak rate of the AdamW beside Muon", above=0)
    new_rows_lr0: float = setting(0.02, "in fine-tuning, Muon's peak rate for rows that got no weights", above=0)
    lr_hold: float = setting(0.3, "share of the run before the rate starts to fall", least=0, below=1)
    lr_every: Literal["step", "epoch"] = setting("step", "how often the falling rate changes")
    cos_lr: bool = setting(False, "the rate falls along a cosine, not a line")
    momentum: float = setting(0.8, "of Muon and SGD; Adam's beta1", above=0, below=1)
    beta2: float = setting(0.95, "Adam's, and that of the AdamW beside Muon", above=0, below=1)
    weight_decay: float = setting(0.0, "on kernels, never on biases and norms", least=0)
    warmup_epochs: float | None = setting(None, "length of the warm-up; unset, a twentieth of the run", least=0)
    warmup_steps: int = setting(0, "the warm-up lasts at least this many steps", least=0)
    warmup_momentum: float | None = setting(None, "momentum at the start of the warm-up", least=0, below=1)
    warmup_bias_lr: float = setting(0.0, "the biases' rate at the start of the warm-up", least=0)
    nominal_batch: int = setting(0, "gradients are accumulated to this many images", least=0)
    clip_norm: float = setting(0.0, "largest gradient norm; 0 is no limit", least=0)
    ema_decay: float = setting(0.0, "decay of the weights' moving average; 0 keeps none", least=0, below=1)
    bn_momentum: float = setting(0.1, "of BatchNorm's running statistics", above=0, most=1)
    head_priors: Literal["data", "fixed"] = setting("data", "where a new head's biases start; fixed is YOLOv5's")
    anchors: float | None = setting(None, "fit this many anchors per level, in place of the model's", least=0, most=32)


@dataclass(frozen=True)
class AugmentSettings(Settings):
    hsv_h: float = setting(0.015, "hue gain, plus or minus", least=0, most=1)
    hsv_s: float = setting(0.7, "saturation gain, plus or minus", least=0, most=1)
    hsv_v: float = setting(0.4, "brightness gain, plus or minus", least=0, most=1)
    degrees: float = setting(0.0, "rotation, plus or minus", least=0, most=360)
    translate: float = setting(0.1, "shift as a share of the image, plus or minus", least=0, most=1)
    scale: float = setting(0.5, "zoom gain, plus or minus", least=0, below=1)
    shear: float = setting(0.0, "shear in degrees, plus or minus", least=0, below=90)
    perspective: float = setting(0.0, "perspective per pixel, plus or minus", least=0, most=0.001)
    flipud: float = setting(0.0, "chance of a flip top to bottom", least=0, most=1)
    fliplr: float = setting(0.5, "chance of a flip left to right", least=0, most=1)
    mosaic: float = setting(1.0, "chance of a four-image mosaic", least=0, most=1)
    mixup: float = setting(0.0, "chance that a mosaic is blended with another", least=0, most=1)
    plain_finish: float = setting(0.25, "share of the run, at its end, with no mosaic or mixup", least=0, most=1)


YOLOV5_RECIPE = {
    "optimizer": "SGD",
    "lrf": 0.01,
    "lr_hold": 0.0,
    "lr_every": "epoch",
    "momentum": 0.937,
    "beta2": 0.999,
    "weight_decay": 0.0005,
    "warmup_epochs": 3.0,
    "warmup_steps": 100,
    "warmup_momentum": 0.8,
    "warmup_bias_lr": 0.1,
    "nominal_batch": 64,
    "clip_norm": 10.0,
    "ema_decay": 0.9999,
    "bn_momentum": 0.03,
    "head_priors": "fixed",
    "plain_finish": 0.0,
    "obj_target": "score",
}
OPTIMIZER_DEFAULTS: dict[str, dict[str, float]] = {
    "Muon": {},
    # The v3 and v4 losses are sums, and unclipped SGD diverges on them in its first steps.
    "SGD": {"lr0": 0.01, "momentum": 0.937, "clip_norm": 10.0},
    "Adam": {"lr0": 0.002},
    "AdamW": {"lr0": 0.002},
}
AUGMENTED_EPOCHS = (10, 60)  # runs of these lengths get half the augmentation, and all of it
FINE_TUNING_REACH, FINE_TUNING_RATES = 0.08, (0.0003, 0.005)
OPTIMIZER_KEYS = ("lr0", "adamw_lr0", "new_rows_lr0", "momentum", "beta2", "clip_norm")  # go with a replaced optimiser
SECTIONS = (LossSettings, RecipeSettings, AugmentSettings)
KEYS = [entry.key for section in SECTIONS for entry in entries(section)]


@dataclass(frozen=True)
class Hyp:
    loss: LossSettings
    recipe: RecipeSettings
    augment: AugmentSettings
    written: dict[str, Any] = dataclasses.field(compare=False)  # as the user spelt them, with any recipe implied
    notes: tuple[str, ...] = ()  # to tell the user

    def fitted(self, epochs: int, images: int, pretrained: bool) -> Hyp:
        """With the defaults that suit such a run."""
        return dataclasses.replace(
            build_hyp(self.written, fitted_defaults(epochs, images, pretrained)), notes=self.notes
        )

    def written_values(self) -> dict[str, Any]:
        """As checked."""
        return {key: value for key, value in self.to_dict().items() if key in self.written}

    def unread_keys(self) -> dict[str, str]:
        """The keys that this run never reads, each with the reason."""
        unread = self.loss.unread_keys()
        if self.recipe.optimizer != "Muon":
            reason = f"applies to Muon, and the optimiser is {self.recipe.optimizer}"
            unread |= dict.fromkeys(("adamw_lr0", "new_rows_lr0"), reason)
        if self.recipe.optimizer == "SGD":
            unread["beta2"] = "does not apply to SGD"
        return unread

    def to_dict(self) -> dict[str, Any]:
        """A complete hyp file that trains the same."""
        values, unread = self.loss.to_dict() | self.recipe.to_dict() | self.augment.to_dict(), self.unread_keys()
        return {"loss": values["loss"]} | {key: value for key, value in values.items() if key not in unread}


def fitted_defaults(epochs: int, images: int, pretrained: bool) -> dict[str, float]:
    """What `recipe: fast` changes with the run. A short one cannot overfit, and strong augmentation only slows it."""
    short, long = AUGMENTED_EPOCHS
    strength = 0.5 + 0.5 * min(max(math.log(epochs / short) / math.log(long / short), 0), 1)
    gains = {key: round(strength * getattr(AugmentSettings, key), 3) for key in ("scale", "hsv_s", "hsv_v")}
    # Muon's steps have one length whatever the gradient, so over many of them trained weights would wander off.
    gentle = max(FINE_TUNING_REACH / math.sqrt(epochs * images), FINE_TUNING_RATES[0])
    rates = {"lr0": round(min(gentle, FINE_TUNING_RATES[1]), 5), "adamw_lr0": 0.005}
    return gains | (rates if pretrained else {})


def read_hyp(path: Path | Mapping[str, Any] | None, flags: Mapping[str, Any]) -> Hyp:
    """`flags` are hyp keys given on the command line, which win over the file's."""
    if not isinstance(path, Path):  # from Python, the keys themselves
        return build_hyp({**(path or {}), **flags})
    file = read_yaml(locate(path, "hyp"))
    values = file.values
    if len({str(source["optimizer"]).lower() for source in (values, flags) if "optimizer" in source}) > 1:
        values = {key: value for key, value in values.items() if key not in OPTIMIZER_KEYS}
    try:
        return build_hyp({**values, **flags})
    except SettingError as error:
        if error.key in flags:
            raise
        raise file.error(error.key, error.problem) from None


def build_hyp(written: Mapping[str, Any], fitted: Mapping[str, float] = {}) -> Hyp:
    values, notes = _without_yolov5_leftovers(written)
    for key in values:
        if key not in KEYS:
            raise SettingError(key, f"unknown hyp key.{suggestion(key, KEYS)} docs/settings.md lists them all.")
    values = {key: None if value in NOTHING else value for key, value in values.items()}
    defaults: dict[str, Any] = YOLOV5_RECIPE if pick(RecipeSettings, values).recipe == "yolov5" else dict(fitted)
    optimizer = pick(RecipeSettings, defaults | values).optimizer
    merged = defaults | OPTIMIZER_DEFAULTS[optimizer] | dict(pick(LossSettings, values).family.defaults) | values
    hyp = Hyp(pick(LossSettings, merged), pick(RecipeSettings, merged), pick(AugmentSettings, merged), values, notes)
    for key, reason in hyp.unread_keys().items():
        if key in values:
            raise SettingError(key, f"{reason}. Remove the line, or change the setting that it belongs to.")
    return hyp


@dataclass(frozen=True)
class _Leftovers(Settings):
    iou_t: float = setting(0.2, "never read, here or in YOLOv5; marks a file as one of its own")
    copy_paste: float = setting(0.0, "acts on polygons only, so it is skipped", least=0, most=1)


def _without_yolov5_leftovers(written: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    leftovers, notes = pick(_Leftovers, written), []
    values = {key: value for key, value in written.items() if key not in leftovers.to_dict()}
    if "iou_t" in written and "recipe" not in written:
        values["recipe"] = "yolov5"
        notes.append("The hyp file is one of YOLOv5's (it has iou_t), so it trains under 'recipe: yolov5'.")
    if leftovers.copy_paste:
        notes.append("copy_paste is skipped: it acts on polygons, and this detector trains on boxes.")
    return values, tuple(notes)
