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
from ioulab.models.scales import SCALE_IN_NAME, read_model_yaml
from ioulab.utils.families import FAMILIES

Speller = Callable[..., str]  # takes a command's name and its arguments, and returns the line to paste
SEEDS = 3
USUAL_EPOCHS = 100
LARGEST_WHOLE_IMAGE = 1280  # beyond this, tiles cost less memory than a larger input
SCALES = "nsmlx"
SWITCHES = ("single_cls", "skip_bad", "rect", "multi_scale", "noautoanchor")
DECIDING_DEFAULTS = ("loss", "recipe", "optimizer")  # the other hyp keys' defaults follow these


@dataclass(frozen=True)
class Remedy:
    """Holds a sentence on what to try, and the command that tries it."""

    advice: str
    command: str


class Remedies:
    """Spells the commands for one model. `hyp` must be written to `hyp_file` unless it is empty."""

    def __init__(self, evidence: Evidence, plugins: tuple[Path, ...], hyp_file: Path, spell: Speller) -> None:
        self._scored = evidence.scored
        self._run = evidence.run
        self._spell = spell
        self._plugins = ("--plugin", *plugins) if plugins else ()
        self.notes: list[str] = []  # on where the studies differ from the model's own run
        self.hyp: dict[str, Any] = {}
        self._data = evidence.train.trained_on.dataset.source if evidence.train else self._scored.dataset.source
        if "train" not in read_dataset_config(self._data).splits:
            self.notes.append("This dataset has no train split. Give the studies below a --data that has one.")
        geometry = self._scored.model.meta.geometry
        self._options: dict[str, Any] = {"data": self._data, "imgsz": max(geometry.frame), "tile": geometry.tile}
        if self._run:
            images = len(evidence.train.trained_on.dataset.splits["train"]) if evidence.train else 1
            self.hyp = _own_hyp(self._run, images)
            loss_plugins = (Path(file) for file in self._run.loss_plugins if Path(file).is_file())
            self._options |= self._run_options(self._run)
            self._options["hyp"] = hyp_file if self.hyp else None
            self._options["plugin"] = tuple({path.resolve(): path for path in (*loss_plugins, *plugins)}.values())
        elif isinstance(self._scored.model.meta, ExportMeta):
            self.notes.append("The studies below train the default model, as an export does not name its own.")
        else:
            self._options["weights"] = self._scored.model.path

    def review_labels(self, is_train_split: bool) -> Remedy:
        """Return the label audit of the run's dataset, or of the scored one."""
        data = self._data if is_train_split else self._scored.dataset.source
        command = self._spell("check", data, "--weights", self._scored.model.path, *self._plugins)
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
            model = ("--weights", self._scored.model.path, *self._plugins)
            data = ("--data", self._scored.dataset.source, "--task", self._scored.split)
            return Remedy(f"Run the model at its own size, {size} px.", self._spell("val", *model, *data, "--report"))
        return self._study(f"Train at {size} px.", "imgsz", self._options["imgsz"], size)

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
                return self._study("Try a larger model.", "cfg", cfg, larger)
        elif cfg is None and release_of(weights.name) and (larger := _next_scale(weights)):
            return self._study("Try a larger model.", "weights", weights, larger if larger.exists() else larger.name)
        return self.more_epochs()

    def _study(self, advice: str, key: str, *values: object, **changes: object) -> Remedy:
        if any("," in str(value) for value in values):  # --vary cannot spell it
            return self.more_epochs()
        words: list[object] = []
        for name, value in (self._options | changes).items():
            if value and name != key:
                words.append("--" + name.replace("_", "-"))
                words += [] if value is True else value if isinstance(value, tuple) else [value]
        varied = f"{key}={','.join(map(str, values))}"
        return Remedy(advice, self._spell("compare", *words, "--vary", varied, "--seeds", SEEDS))

    def _run_options(self, run: TrainingRun) -> dict[str, Any]:
        """Return the options that repeat the run. One that is falsy is left to its default."""
        settings = run.settings
        options: dict[str, Any] = {"epochs": settings.epochs}
        if settings.weights:
            weights = Path(settings.weights)
            if weights.is_file() or release_of(weights.name):
                options["weights"] = weights if weights.is_file() else Path(weights.name)
            else:
                self.notes.append(f"The studies below start from scratch, as the run's {weights} was not found.")
        if settings.cfg != settings.weights:  # otherwise the model is that of the weights
            cfg = next(filter(_is_model, (Path(settings.cfg), Path(Path(settings.cfg).name))), None)
            if cfg is None:
                self.notes.append(f"The studies below have another network, as {settings.cfg} was not found.")
            options["cfg"] = cfg
        if settings.fraction < 1:
            options["fraction"] = settings.fraction
        layers = settings.frozen_layers
        if layers and (options.get("weights") or not settings.weights):
            options["freeze"] = (len(layers),) if layers == tuple(range(len(layers))) else (*layers, layers[-1])
        return options | {name: getattr(settings, name) for name in SWITCHES}


def _own_hyp(run: TrainingRun, images: int) -> dict[str, Any]:
    """Return the run's hyp keys that are not defaults. The others may then follow a study's epochs and images."""
    plain = build_hyp({}).to_dict()
    deciding = {key: run.hyp[key] for key in DECIDING_DEFAULTS if run.hyp[key] != plain[key]}
    defaults = build_hyp(deciding).fitted(run.settings.epochs, images, bool(run.settings.weights)).to_dict()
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
        read_model_yaml(cfg)
    except IoULabError:
        return False
    return True
