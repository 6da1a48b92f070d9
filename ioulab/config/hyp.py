"""Hyp files: what a run trains, and how. A file holds only what differs from the defaults, and what it holds wins."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ioulab.errors import IoULabError, SettingError, suggestion
from ioulab.schema import Settings, entries, pick, setting
from ioulab.system.files import locate
from ioulab.system.yaml_files import NOTHING, read_yaml
from ioulab.utils.box_loss_names import constant_keys, set_plugin_values
from ioulab.utils.families import FAMILIES, default_family
from ioulab.utils.iou import BOX_LOSSES
from ioulab.utils.loss_settings import LossSettings

OptimizerName = Literal["Muon", "SGD", "Adam", "AdamW"]


@dataclass(frozen=True)
class RecipeSettings(Settings):
    """Holds the hyp keys of the optimizer and the schedule. The defaults are those of `recipe: fast`."""

    recipe: Literal["fast", "yolov5"] = setting("fast", "the set of defaults for the keys below")
    optimizer: OptimizerName = setting(
        "Muon", "the optimizer; Muon trains the convolution kernels, and an AdamW trains the rest"
    )
    lr0: float = setting(0.02, "the optimizer's peak learning rate", above=0)
    lrf: float = setting(0.0, "the final learning rate, as a fraction of lr0", least=0)
    adamw_lr0: float = setting(0.01, "the peak learning rate of the AdamW that works with Muon", above=0)
    new_rows_lr0: float = setting(
        0.02, "in fine-tuning, Muon's peak learning rate for the layers that got no trained weights", above=0
    )
    lr_hold: float = setting(0.3, "the fraction of the run before the learning rate starts to fall", least=0, below=1)
    lr_every: Literal["step", "epoch"] = setting("step", "how often the falling learning rate is updated")
    cos_lr: bool = setting(False, "lower the learning rate along a cosine, not a straight line")
    momentum: float = setting(0.8, "the momentum of Muon and SGD, or beta1 of Adam and AdamW", above=0, below=1)
    beta2: float = setting(0.95, "beta2 of Adam and AdamW, and of the AdamW that works with Muon", above=0, below=1)
    weight_decay: float = setting(0.0, "weight decay on kernels; biases and norm layers get none", least=0)
    warmup_epochs: float | None = setting(
        None, "the length of the warm-up in epochs; default: a twentieth of the run", least=0
    )
    warmup_steps: int = setting(0, "the least number of steps in the warm-up", least=0)
    warmup_momentum: float | None = setting(None, "the momentum at the start of the warm-up", least=0, below=1)
    warmup_bias_lr: float = setting(0.0, "the learning rate of the biases at the start of the warm-up", least=0)
    nominal_batch: int = setting(0, "accumulate gradients over this many images before each optimizer step", least=0)
    clip_norm: float = setting(0.0, "clip gradients to this norm; 0 turns clipping off", least=0)
    ema_decay: float = setting(
        0.0, "the decay of the weights' moving average (EMA); 0 turns the EMA off", least=0, below=1
    )
    bn_momentum: float = setting(0.1, "the momentum of BatchNorm's running statistics", above=0, most=1)
    head_priors: Literal["data", "fixed"] = setting(
        "data", "how a new head's biases start: from the data, or at YOLOv5's and Ultralytics' fixed values"
    )
    anchors: float | None = setting(
        None, "fit this many anchors per level to the data, in place of the model's anchors", least=0, most=32
    )


@dataclass(frozen=True)
class AugmentSettings(Settings):
    """Holds the hyp keys of the augmentation."""

    hsv_h: float = setting(0.015, "hue gain, plus or minus", least=0, most=1)
    hsv_s: float = setting(0.7, "saturation gain, plus or minus", least=0, most=1)
    hsv_v: float = setting(0.4, "brightness gain, plus or minus", least=0, most=1)
    degrees: float = setting(0.0, "rotation in degrees, plus or minus", least=0, most=360)
    translate: float = setting(0.1, "shift as a fraction of the image, plus or minus", least=0, most=1)
    scale: float = setting(0.5, "zoom gain, plus or minus", least=0, below=1)
    shear: float = setting(0.0, "shear in degrees, plus or minus", least=0, below=90)
    perspective: float = setting(0.0, "perspective per pixel, plus or minus", least=0, most=0.001)
    flipud: float = setting(0.0, "probability of a top-to-bottom flip", least=0, most=1)
    fliplr: float = setting(0.5, "probability of a left-to-right flip", least=0, most=1)
    mosaic: float = setting(1.0, "probability of a four-image mosaic", least=0, most=1)
    mixup: float = setting(0.0, "probability that a mosaic is blended with another", least=0, most=1)
    plain_finish: float = setting(0.25, "the last fraction of the run, which has no mosaic or mixup", least=0, most=1)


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
FINE_TUNING_REACH = 0.08  # Muon's learning rate, times the square root of the number of images that the run sees
FINE_TUNING_LR_RANGE = (0.0003, 0.005)
FINE_TUNING_ADAMW_LR = 0.005
# A hyp file's values for these suit its own optimizer, so they are dropped when --optimizer names another.
OPTIMIZER_KEYS = ("lr0", "adamw_lr0", "new_rows_lr0", "momentum", "beta2", "clip_norm")
GAIN_RANGE = 10  # a box gain this many times below its family's usual one was written for another family
SECTIONS = (LossSettings, RecipeSettings, AugmentSettings)
KEYS = [entry.key for section in SECTIONS for entry in entries(section)]  # the built-in ones


@dataclass(frozen=True)
class Hyp:
    """Holds a run's checked hyperparameters, and remembers which of them the user wrote."""

    loss: LossSettings
    recipe: RecipeSettings
    augment: AugmentSettings
    written: dict[str, Any] = dataclasses.field(compare=False)  # as spelt, with any recipe or family implied
    notes: tuple[str, ...] = ()  # to tell the user

    def fitted(self, epochs: int, images: int, pretrained: bool) -> Hyp:
        """Return this hyp with the defaults that suit a run of that length and start."""
        hyp = build_hyp(self.written, fitted_defaults(epochs, images, pretrained))
        return dataclasses.replace(hyp, notes=self.notes)

    def written_values(self) -> dict[str, Any]:
        """Return the checked values of the keys that the user wrote."""
        return {key: value for key, value in self.to_dict().items() if key in self.written}

    def unread_keys(self) -> dict[str, str]:
        """Return the keys that this run never reads, each with the reason."""
        unread = self.loss.unread_keys()
        if not self.loss.family.has_anchors:
            unread["anchors"] = f"applies to a head with anchors, and this is loss {self.loss.loss}"
        if self.recipe.optimizer != "Muon":
            reason = f"applies to Muon, and the optimizer is {self.recipe.optimizer}"
            unread |= dict.fromkeys(("adamw_lr0", "new_rows_lr0"), reason)
        if self.recipe.optimizer == "SGD":
            unread["beta2"] = "does not apply to SGD"
        return unread

    def to_dict(self) -> dict[str, Any]:
        """Return the values of a complete hyp file that trains the same."""
        values = self.loss.to_dict() | self.recipe.to_dict() | self.augment.to_dict()
        unread = self.unread_keys()
        return {"loss": values["loss"]} | {key: value for key, value in values.items() if key not in unread}


def hyp_keys() -> list[str]:
    """Return every hyp key that is known now: the built-in ones, and those of the plugins that are loaded."""
    return list(dict.fromkeys([*KEYS, *constant_keys()]))


def fitted_defaults(epochs: int, images: int, pretrained: bool) -> dict[str, float]:
    """Return the defaults of `recipe: fast` that depend on the run."""
    # A short run cannot overfit, so strong augmentation only slows it down.
    short, long = AUGMENTED_EPOCHS
    length = math.log(epochs / short) / math.log(long / short)
    strength = 0.5 + 0.5 * min(max(length, 0), 1)
    defaults = {key: round(strength * getattr(AugmentSettings, key), 3) for key in ("scale", "hsv_s", "hsv_v")}
    if pretrained:
        # Muon's steps have the same length whatever the gradient, so trained weights would drift over many of them.
        lowest, highest = FINE_TUNING_LR_RANGE
        learning_rate = FINE_TUNING_REACH / math.sqrt(epochs * images)
        defaults["lr0"] = round(min(max(learning_rate, lowest), highest), 5)
        defaults["adamw_lr0"] = FINE_TUNING_ADAMW_LR
    return defaults


def read_hyp(
    path: Path | Mapping[str, Any] | None, flags: Mapping[str, Any], family_of_model: Callable[[], str] | None = None
) -> Hyp:
    """Read a hyp file, or take its keys from a dict. `flags` are hyp keys from the command line, and they win.

    `family_of_model` is asked for the loss family if the file names none.
    """
    if not isinstance(path, Path):  # from Python, the keys themselves
        return build_hyp(_with_family({**(path or {}), **flags}, family_of_model))
    file = read_yaml(locate(path, "hyp"))
    values = file.values
    optimizers = {str(source["optimizer"]).lower() for source in (values, flags) if "optimizer" in source}
    if len(optimizers) > 1:
        values = {key: value for key, value in values.items() if key not in OPTIMIZER_KEYS}
    try:
        return build_hyp(_with_family({**values, **flags}, family_of_model))
    except SettingError as error:
        if error.key in flags:
            raise
        raise file.error(error.key, error.problem) from None


def check_hyp(path: Path | Mapping[str, Any] | None, flags: Mapping[str, Any]) -> None:
    """Raise for a hyp that is wrong whatever the model. This needs no checkpoint, and so no torch."""
    try:
        read_hyp(path, flags)
    except IoULabError as with_anchors:
        try:
            read_hyp(path, flags, lambda: default_family(has_anchors=False))
        except IoULabError as without_anchors:
            if str(without_anchors) == str(with_anchors):  # otherwise, the model decides which is the mistake
                raise with_anchors from None


def _with_family(values: dict[str, Any], family_of_model: Callable[[], str] | None) -> dict[str, Any]:
    if "loss" in values or family_of_model is None:
        return values
    family = family_of_model()
    if family == LossSettings.loss:
        return values
    refuse_gains_for_anchors(values, family)
    return {"loss": family, **values}


def refuse_gains_for_anchors(values: Mapping[str, Any], family: str) -> None:
    """Raise if a hyp that names no family has the gains of the family with anchors, which are on another scale."""
    usual_gain = FAMILIES[family].defaults["box"]
    gain = pick(LossSettings, {"box": values.get("box", usual_gain)}).box
    if 0 < gain < usual_gain / GAIN_RANGE:
        raise SettingError(
            "box",
            f"{gain:g} suits loss {LossSettings.loss}. This anchor-free model gets loss {family}, whose box gain is "
            f"{usual_gain:g}. Remove the line, or name the family that you mean, as in 'loss: {family}'.",
        )


def build_hyp(written: Mapping[str, Any], fitted: Mapping[str, float] = {}) -> Hyp:
    """Check the written keys, and fill in the rest.

    Later sources win: the recipe's defaults (`fitted`, under `recipe: fast`), the optimizer's, the loss family's, and
    the written keys.
    """
    values, notes = _without_yolov5_leftovers(written)
    values = {key: None if value in NOTHING else value for key, value in values.items()}
    _refuse_unknown_keys(values)
    defaults: dict[str, Any] = YOLOV5_RECIPE if pick(RecipeSettings, values).recipe == "yolov5" else dict(fitted)
    optimizer = pick(RecipeSettings, defaults | values).optimizer
    family = pick(LossSettings, values).family
    merged = defaults | OPTIMIZER_DEFAULTS[optimizer] | dict(family.defaults) | values
    hyp = Hyp(pick(LossSettings, merged), pick(RecipeSettings, merged), pick(AugmentSettings, merged), values, notes)
    for key, reason in hyp.unread_keys().items():
        if key in values:
            raise SettingError(key, f"{reason}. Remove the line, or change the setting that it belongs to.")
    set_plugin_values(hyp.loss, hyp.loss.box_losses_in_use, values)
    return hyp


def _refuse_unknown_keys(values: Mapping[str, Any]) -> None:
    known = hyp_keys()
    for key in values:
        if key not in known:
            # A plugin's key is unknown if its plugin is not loaded, and the error of its loss says that.
            pick(LossSettings, {name: values[name] for name in ("box_loss", "assign_overlap") if name in values})
            has_plugins = any(spec.plugin for spec in BOX_LOSSES.values())
            hint = " A plugin declares its own with register_box_loss(hyp={...})." if has_plugins else ""
            raise SettingError(key, f"unknown hyp key.{suggestion(key, known)} docs/settings.md lists them all.{hint}")


@dataclass(frozen=True)
class _Leftovers(Settings):
    """Holds the keys of YOLOv5's hyp files that have no effect here."""

    iou_t: float = setting(0.2, "never read, here or in YOLOv5; marks a file as one of its own")
    copy_paste: float = setting(0.0, "acts on polygons only, so it is skipped", least=0, most=1)


LEFTOVER_KEYS = [entry.key for entry in entries(_Leftovers)]


def _without_yolov5_leftovers(written: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the keys without those of `_Leftovers`, and notes that tell the user what became of them."""
    leftovers = pick(_Leftovers, written)
    notes = []
    values = {key: value for key, value in written.items() if key not in LEFTOVER_KEYS}
    if "iou_t" in written and "recipe" not in written:
        values["recipe"] = "yolov5"
        notes.append("The hyp file is one of YOLOv5's (it has iou_t), so it trains under 'recipe: yolov5'.")
    if leftovers.copy_paste:
        notes.append("copy_paste is skipped: it acts on polygons, and this detector trains on boxes.")
    return values, tuple(notes)
