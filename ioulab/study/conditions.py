"""What all runs of a study or a search have in common. It is settled once, so that no run settles it otherwise."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab.checkpoint import read_checkpoint
from ioulab.datasets.records import Dataset, files_digest, fingerprint, images_digest
from ioulab.errors import IoULabError
from ioulab.files import locate
from ioulab.framing import Framing
from ioulab.hyp import Hyp
from ioulab.models.spec import read_spec
from ioulab.options.training import RunOptions, TrainOptions
from ioulab.plugins import PLUGIN_PREFIX
from ioulab.schema import entries
from ioulab.study.folder import key_of
from ioulab.training.automatic import epochs_of
from ioulab.training.settings import RunSettings
from ioulab.training.setup import Setup
from ioulab.utils.box_loss import parse_mix
from ioulab.utils.iou import KINDS

VALIDATIONS = 10  # per run, for its learning curve
# The options that change a run's result whatever the machine, and the settings that they resolve to.
ASKED = (
    "epochs",
    "imgsz",
    "tile",
    "batch_size",
    "freeze",
    "patience",
    "rect",
    "multi_scale",
    "noautoanchor",
    "precision",
    "compile",
    "threads",
)
DECIDING = (*(key for key in ASKED if key != "freeze"), "frozen_rows")


@dataclass(frozen=True)
class Conditions:
    options: TrainOptions  # with nothing left automatic, and no hyp, seed or folder
    framing: Framing
    fingerprint: str  # by which another process knows that it has read the same dataset
    key: str

    def run_key(self, hyp: Hyp, seed: int, *more: object) -> str:
        """`hyp` is fitted to the run."""
        files = [] if hyp.loss.loss == "v3" else [KINDS[name].plugin for name in parse_mix(hyp.loss.box_loss)]
        return key_of(self.key, _plugin_key(self.options.plugin, filter(None, files)), hyp.plain(), seed, *more)


def inputs_key(options: RunOptions, dataset: Dataset) -> str:
    """Of the images' bytes, the labels, the model and its first weights; not of where they lie."""
    if options.weights and not options.weights.is_file():
        read_checkpoint(options.weights)  # fetches an official one, or says what is wrong
    document = read_spec(options.cfg).document if options.cfg else None
    return key_of(content_key(dataset), document, files_digest([options.weights] if options.weights else []))


def content_key(dataset: Dataset) -> str:
    records = [record for split in dataset.splits.values() for record in split]
    labels = hashlib.sha256(b"".join(record.crowds.tobytes() + record.areas.tobytes() for record in records))
    return key_of(fingerprint(dataset), labels.hexdigest(), images_digest(dataset))


def asked_key(options: RunOptions, inputs: str, device_type: str) -> str:
    """Studies that share it can share their automatic settings, and with those their runs."""
    return key_of(inputs, device_type, {key: options.plain()[key] for key in ASKED})


def run_options(options: RunOptions, automatic: Mapping[str, Any]) -> TrainOptions:
    """`automatic` is what an earlier study settled on."""
    values = {entry.key: getattr(options, entry.key) for entry in entries(RunOptions)}
    values |= {key: value for key, value in automatic.items() if values[key] in (None, -1)}
    period = options.val_period or (1 if options.patience else math.ceil(epochs_of(options) / VALIDATIONS))
    # Stopping early would flatter a run, as picking its best epoch does. The flags for hyp keys are in each hyp.
    own: dict[str, Any] = {"patience": options.patience or 0, "val_period": period, "noplots": True, "exist_ok": True}
    return TrainOptions(**{key: value for key, value in (values | own).items() if key not in options.hyp_flags()})


def automatic_settings(run: RunSettings) -> dict[str, Any]:
    """Those that depend on the machine and change the result. Only a cache on the device does."""
    chosen = {"batch_size": run.batch_size, "precision": run.precision, "threads": run.threads}
    return (
        chosen | {"compile": "on" if run.compile else "off"} | ({"cache": run.cache} if run.cache == "device" else {})
    )


def settle(options: TrainOptions, setup: Setup, inputs: str) -> Conditions:
    """`setup` is of one run with those options."""
    run = setup.run
    fixed = {"epochs": run.epochs, "imgsz": run.imgsz, "tile": run.tile, "cache": run.cache, "workers": run.workers}
    paths = {"data": setup.dataset.source.absolute(), "plugin": tuple(path.absolute() for path in options.plugin)}
    paths |= {
        "cfg": options.cfg and locate(options.cfg, "model").absolute(),
        "weights": options.weights and options.weights.absolute(),
    }
    deciding = {key: getattr(run, key) for key in DECIDING} | {
        "device": run.device.partition(":")[0],
        "renders_on_device": run.cache == "device",
        "validations": run.patience and [run.noval, run.val_period],  # they decide when it stops
        "blocks": _plugin_key(options.plugin, setup.model.network.plugin_blocks().values()),
    }
    if run.pretrained_lr:  # the other runs keep the keys that they are stored under
        deciding["has_pretrained_lr"] = True
    changes: dict[str, Any] = fixed | paths | automatic_settings(run) | {"hyp": None, "device": run.device}
    return Conditions(
        dataclasses.replace(options, **changes), run.framing, fingerprint(setup.dataset), key_of(inputs, deciding)
    )


def _plugin_key(plugins: Sequence[Path], used: Iterable[str]) -> str:
    """Of the plugins with the `used` names, and of any module beside them that has been imported."""
    if not (names := sorted(used)):
        return ""
    if not plugins or _main_script() in names:
        raise IoULabError(
            f"each run loads its plugins anew. Move those of {names[0]} to a file, and give it as plugin."
        )
    modules = (module for name, module in list(sys.modules.items()) if not name.startswith(("__m", PLUGIN_PREFIX)))
    files = {Path(file).resolve() for module in modules if isinstance(file := getattr(module, "__file__", None), str)}
    folders = {path.resolve().parent for path in plugins}
    helpers = [path for path in files if path.parent in folders and path.is_file()]
    return files_digest([path for path in plugins if path.name in names] + sorted(helpers))


def _main_script() -> str:
    return Path(getattr(sys.modules["__main__"], "__file__", None) or "your program").name
