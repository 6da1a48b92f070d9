"""The commands that test a remedy. A study repeats the model's own run, and varies one thing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab.checkpoints.metadata import ExportMeta
from ioulab.checkpoints.official import release_of
from ioulab.config.hyp import build_hyp
from ioulab.config.options.common import DEFAULT_MODEL
from ioulab.datasets.loading import read_dataset_config
from ioulab.diagnosis.evidence import Evidence
from ioulab.diagnosis.training_run import TrainingRun
from ioulab.errors import IoULabError
from ioulab.models.scales import SCALE_IN_NAME
from ioulab.models.spec import read_model_spec
from ioulab.utils.families import FAMILIES

Speller = Callable[..., str]  # takes a command's name and its arguments, and returns the line to paste
SEEDS = 3
USUAL_EPOCHS = 100
LARGEST_WHOLE_IMAGE = 1280  # beyond this, tiles cost less memory than a larger input
SCALES = "nsmlx"
REPEATED = ("epochs", "seed", "single_cls", "rect", "multi_scale", "noautoanchor")  # settings that are options too
FITTING_BATCH = {"batch_size": None}  # for an arm that needs more memory: the run's own batch may not fit then
DECIDING_DEFAULTS = ("loss", "recipe", "optimizer")  # the other hyp keys' defaults follow these


@dataclass(frozen=True)
class Remedy:
    """Holds a sentence on what to try, and the command that tries it."""

    advice: str
    command: str


class Remedies:
    """Spells the commands for one model. `hyp` must be written to `hyp_file` unless it is empty."""

    def __init__(self, evidence: Evidence, hyp_file: Path, spell: Speller) -> None:
        self._scored = scored = evidence.scored
        self._run = evidence.run
        self._spell = spell
        self.notes: list[str] = []  # on where the studies differ from the model's own run
        self.hyp: dict[str, Any] = {}
        self._data = evidence.train.trained_on.dataset.source if evidence.train else scored.dataset.source
        if "train" not in read_dataset_config(self._data).splits:
            self.notes.append("This dataset has no train split. Give the studies a --data that has one.")
        geometry = scored.model.meta.geometry
        self._options: dict[str, Any] = {"data": self._data, "imgsz": max(geometry.frame), "tile": geometry.tile}
        self._options |= self._val_options("single_cls", "skip_bad", "plugin")
        if self._run:
            self._options |= self._run_options(self._run)
            images = len(evidence.train.trained_on.dataset.splits["train"]) if evidence.train else 1
            self.hyp = _own_hyp(self._run, images)
            self._options["hyp"] = hyp_file if self.hyp else None
        elif isinstance(scored.model.meta, ExportMeta):
            self.notes.append("The studies train the default model, as an export does not name its own.")
        else:
            self.notes.append("The studies fine-tune this checkpoint with the default settings.")
            self._options["weights"] = scored.model.path

    def review_labels(self, is_train_split: bool) -> Remedy:
        """Return the label audit of the run's dataset, or of the scored one. It runs the model as val did."""
        data = self._data if is_train_split else self._scored.dataset.source
        flags = _flags(self._val_options("imgsz", "single_cls", "plugin"))
        if (tile := self._scored.options.tile) is not None:
            flags += ["--tile", tile]  # 0 is no default here: it turns the model's tiles off
        command = self._spell("check", data, "--weights", self._scored.model.path, *flags)
        return Remedy("Look at these labels, correct those that are wrong, and train again.", command)

    def larger_images(self) -> Remedy:
        """Return the study of twice the image size, or of tiles for large photos, unless val shrank the images."""
        size = self._options["imgsz"]
        geometry = self._scored.predictor.geometry
        if max(geometry.frame) < size and geometry.tile == self._options["tile"]:
            return self.image_size(size)
        photo_sides = sorted(max(record.size) for record in self._scored.matching.records)
        is_much_shrunk = photo_sides[len(photo_sides) // 2] > 2 * size
        if 2 * size >= LARGEST_WHOLE_IMAGE and is_much_shrunk and not self._options["tile"]:
            return self._study("Train on tiles, which keep the photos' full resolution.", "tile", 0, size)
        return self.image_size(2 * size)

    def image_size(self, size: int) -> Remedy:
        """Return the study of that image size. The model's own size needs no training."""
        if size == self._options["imgsz"]:
            scored = self._scored
            options = {"weights": scored.model.path, "data": scored.dataset.source, "task": scored.split}
            flags = _flags(options | self._val_options("single_cls", "skip_bad", "plugin", "report"))
            return Remedy(f"Run the model at its own size, {size} px.", self._spell("val", *flags))
        changes = FITTING_BATCH if size > self._options["imgsz"] else {}
        return self._study(f"Train at {size} px.", "imgsz", self._options["imgsz"], size, **changes)

    def more_images(self) -> Remedy:
        """Return the study of all the images, or else of half, which shows what doubling them is worth."""
        if fraction := self._options.get("fraction"):
            return self._study("Train on all the images.", "fraction", fraction, 1)
        advice = "Label more images. If half of them train a clearly worse model, more will help."
        return self._study(advice, "fraction", 1, 0.5)

    def more_epochs(self) -> Remedy:
        """Return the study of a run that is three times as long."""
        epochs = self._options.get("epochs", USUAL_EPOCHS)
        return self._study(f"Train for {3 * epochs} epochs.", "epochs", epochs, 3 * epochs)

    def other_box_loss(self) -> Remedy:
        """Return the study of other box losses. A family with no choice of one gets a larger image size."""
        if self._run and not FAMILIES[self._run.hyp["loss"]].has_box_loss:
            return self.larger_images()
        own = self._run.hyp["box_loss"] if self._run else "ciou"
        return self._study("Try another box loss.", "box_loss", own, "ciou" if own == "eiou" else "eiou")

    def stronger_model(self) -> Remedy:
        """Return the study of pretrained weights, or else of the next larger model, or else of a longer run."""
        weights = self._options.get("weights")
        cfg = self._options.get("cfg")
        if weights is None:
            cfg = Path(cfg or DEFAULT_MODEL)
            released = f"{cfg.stem.partition('-')[0]}.pt"
            if release_of(released):
                return self._study("Start from pretrained weights.", "weights", "none", released, cfg=cfg)
            if (larger := _next_scale(cfg)) and _is_model(larger):
                return self._study("Try a larger model.", "cfg", cfg, larger, **FITTING_BATCH)
        elif cfg is None and release_of(weights.name) and (larger := _next_scale(weights)):
            named = larger if larger.exists() else larger.name
            return self._study("Try a larger model.", "weights", weights, named, **FITTING_BATCH)
        return self.more_epochs()

    def _study(self, advice: str, key: str, *values: object, **changes: object) -> Remedy:
        if any("," in str(value) for value in values):  # --vary cannot spell it
            return self.more_epochs()
        flags = _flags(self._options | changes | {key: None})
        varied = f"{key}={','.join(map(str, values))}"
        return Remedy(advice, self._spell("compare", *flags, "--vary", varied, "--seeds", SEEDS))

    def _val_options(self, *keys: str) -> dict[str, Any]:
        return {key: getattr(self._scored.options, key) for key in keys}

    def _run_options(self, run: TrainingRun) -> dict[str, Any]:
        """Return the options that repeat the run. One that is falsy is left to its default."""
        settings = run.settings
        options = self._start_of(run) | {name: getattr(settings, name) for name in REPEATED}
        if settings.world_size == 1:  # a study's run has one device, which may not hold the batch of several
            options["batch_size"] = settings.batch_size
        if settings.fraction < 1:
            options["fraction"] = settings.fraction
        layers = settings.frozen_layers
        if layers and (options.get("weights") or not settings.weights):
            # One number is a count of layers, so a single later layer is named twice.
            options["freeze"] = (len(layers),) if layers == tuple(range(len(layers))) else (*layers, layers[-1])
        options["skip_bad"] = settings.skip_bad or self._scored.options.skip_bad
        plugins = (*filter(Path.is_file, map(Path, run.loss_plugins)), *self._scored.options.plugin)
        options["plugin"] = tuple({path.resolve(): path for path in plugins}.values())
        return options

    def _start_of(self, run: TrainingRun) -> dict[str, Any]:
        """Return the run's weights and model yaml, as far as they are found from here. Note what is not."""
        settings = run.settings
        options: dict[str, Any] = {}
        weights = Path(settings.weights)
        if weights.is_file() or release_of(weights.name):
            options["weights"] = weights if weights.is_file() else Path(weights.name)
        elif settings.weights:
            self.notes.append(f"The studies start from scratch, as the run's {weights} was not found.")
        if settings.cfg == settings.weights:  # the network is that of the weights
            is_same_network = bool(options) or read_model_spec(DEFAULT_MODEL).body == run.model.body
        else:
            options["cfg"] = next(filter(_is_model, (Path(settings.cfg), Path(Path(settings.cfg).name))), None)
            is_same_network = bool(options["cfg"]) and read_model_spec(options["cfg"]).body == run.model.body
        if not is_same_network:
            self.notes.append(f"The studies have another network, as {settings.cfg} has changed or was not found.")
        return options


def _flags(options: dict[str, Any]) -> list[object]:
    """Return the words that give those options. One that is falsy is left out."""
    words: list[object] = []
    for name, value in options.items():
        if value:
            words.append("--" + name.replace("_", "-"))
        if value and value is not True:
            words += value if isinstance(value, tuple) else [value]
    return words


def _own_hyp(run: TrainingRun, images: int) -> dict[str, Any]:
    """Return the run's hyp keys that are not defaults. The others may then follow a study's epochs and images."""
    plain = build_hyp({}).to_dict()
    deciding = {key: run.hyp[key] for key in DECIDING_DEFAULTS if run.hyp[key] != plain[key]}
    is_pretrained = bool(run.settings.weights) or run.model.has_pretrained_backbone
    defaults = build_hyp(deciding).fitted(run.settings.epochs, images, is_pretrained).to_dict()
    return deciding | {key: value for key, value in run.hyp.items() if key not in defaults or value != defaults[key]}


def _next_scale(model: Path) -> Path | None:
    """Return yolov5s.yaml for yolov5n.yaml, and so on."""
    in_name = SCALE_IN_NAME.match(model.name)
    if not in_name or in_name["scale"] not in SCALES[:-1]:
        return None
    larger = SCALES[SCALES.index(in_name["scale"]) + 1]
    return model.with_name(in_name["family"] + larger + model.name[in_name.end() :])


def _is_model(cfg: Path) -> bool:
    try:
        read_model_spec(cfg)
    except IoULabError:
        return False
    return True
