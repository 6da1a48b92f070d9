"""--resume: finding the run, and the spec with which it goes on."""

import dataclasses
import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ioulab.config.hyp import read_hyp
from ioulab.config.options.training import LATEST, TrainOptions
from ioulab.datasets.held_out import with_stored_val
from ioulab.datasets.records import Dataset, fingerprint
from ioulab.errors import IoULabError
from ioulab.imaging.letterbox import round_up
from ioulab.models.spec import read_model_spec
from ioulab.system.concurrency import default_workers
from ioulab.system.devices import choose_device, has_bfloat16, training_precision, why_unusable
from ioulab.system.machine import cores
from ioulab.training import auto_settings
from ioulab.training.checkpointer import SavedRun
from ioulab.training.ddp import DistContext
from ioulab.training.inputs import RunInputs, dataset_digest, read_inputs
from ioulab.training.resolve import frozen_layers
from ioulab.training.run_folder import RunFolder, latest_run
from ioulab.training.spec import ROLES, RunSettings, RunSpec
from ioulab.utils.families import default_family

log = logging.getLogger(__name__)


def find_last_checkpoint(options: TrainOptions) -> Path:
    """Return the last.pt that --resume stands for."""
    if options.resume == LATEST:
        return latest_run(options.project, options.given().get("name")).last
    path = Path(options.resume or "").expanduser()
    if (path / "study.json").exists():
        raise IoULabError(f"{path} holds a study or a search. Resume it with compare, or with --evolve.")
    return RunFolder(path).last if path.is_dir() else path


def resumed_settings(options: TrainOptions, saved: SavedRun, dist: DistContext) -> RunSettings:
    """Return the saved settings as they suit this machine. The first command may be given again, but not changed."""
    if changed := _changed_keys(options, saved):
        raise IoULabError(
            f"--resume keeps the run's settings, and this command changes '{changed[0]}'. "
            f"Leave that out, or start a new run with --weights {saved.folder.last}."
        )
    settings = on_this_machine(saved.settings, options, dist)
    if not options.data and not Path(settings.data).exists():
        raise IoULabError(f"the run's dataset is no longer at {settings.data}. Give its new place with --data.")
    return settings


def read_dataset_again(settings: RunSettings, saved: SavedRun) -> RunInputs:
    """Read the run's dataset, and refuse it if a label or an image has changed."""
    divide = partial(with_stored_val, stored_marks=saved.held_out)
    inputs = read_inputs(Path(settings.data), None, settings.skip_bad, settings.single_cls, divide)
    is_same = fingerprint(inputs.dataset) == saved.digests.labels
    if is_same and saved.digests.dataset:
        is_same = dataset_digest(inputs.dataset) == saved.digests.dataset
    if not is_same:
        raise IoULabError(
            f"{settings.data} has other images or labels than the run began with. "
            f"Restore them, or start a new run with --weights {saved.folder.last}."
        )
    return inputs


def resumed_spec(options: TrainOptions, saved: SavedRun, settings: RunSettings, dataset: Dataset) -> RunSpec:
    """Return the spec with which the run goes on. Its images leave a device that cannot hold them."""
    settings = dataclasses.replace(settings, data=str(dataset.source))
    device = torch.device(settings.device)
    if settings.cache == "device" and not options.cache and settings.device.startswith("cuda"):
        image_bytes = auto_settings.cached_bytes(dataset, settings.geometry)
        settings = dataclasses.replace(settings, cache=auto_settings.choose_cache(image_bytes, device))
    network = saved.network
    return RunSpec(saved.hyp, settings, network.spec, network.stride, network.head.spec.strides, saved.digests)


def on_this_machine(saved: RunSettings, options: TrainOptions, dist: DistContext) -> RunSettings:
    """Apply the options that may change, and choose again what the user left open and this machine cannot keep."""
    changes = {key: value for key, value in options.given().items() if key in ROLES and ROLES[key].may_change}
    saved_device = torch.device(saved.device)
    keeps_device = saved.device_was_given and not why_unusable(saved_device)
    asked_device = options.device or (saved.device if keeps_device else None)
    device = choose_device(dist.device or asked_device)
    auto_settings.check_ranks(saved.batch_size, options.sync_bn, device, dist.world_size)
    is_other_type = device.type != saved_device.type

    changes["device"] = str(device)
    changes["device_was_given"] = asked_device is not None
    changes["world_size"] = dist.world_size
    changes["sync_bn"] = (options.sync_bn or saved.sync_bn) and device.type == "cuda"
    shapes_vary = saved.rect or saved.multi_scale
    changes["compile"] = auto_settings.choose_compile(options.compile, shapes_vary, saved.compile and not is_other_type)
    if is_other_type and saved.cache == "device" and not options.cache:
        changes["cache"] = "ram"
    if is_other_type and saved.workers == 0 and options.workers is None:  # a GPU must not wait for its batches
        changes["workers"] = default_workers()
    would_emulate = saved.precision == "bfloat16" and not has_bfloat16(device)
    if (is_other_type or would_emulate) and not options.precision:
        changes["precision"] = training_precision(device)
        log.info("The run began on another device. On %s it goes on in %s.", device, changes["precision"])
    # Sums differ in their last bits with the threads, so a run keeps its number where the machine has as many.
    has_too_few_cores = saved.threads * dist.local_world_size > max(cores(), torch.get_num_threads())
    if saved.world_size != dist.world_size or has_too_few_cores:
        changes["threads"] = auto_settings.choose_threads(options, dist)
    return dataclasses.replace(saved, **changes)


def _changed_keys(options: TrainOptions, saved: SavedRun) -> list[str]:
    """Return the keys that may not change, to which the command gives other values than the run has."""
    current = dataclasses.asdict(saved.settings) | saved.hyp.to_dict()
    changed = [key for key, value in _asked_values(options, saved).items() if value != current.get(key)]
    if options.cfg:
        asked_model = read_model_spec(options.cfg)
        model = saved.network.spec
        if (asked_model.layers, asked_model.settings) != (model.layers, model.settings):
            changed.append("cfg")
    if options.weights and options.weights.name not in (Path(saved.settings.weights).name, "last.pt"):
        changed.append("weights")
    return changed


def _asked_values(options: TrainOptions, saved: SavedRun) -> dict[str, Any]:
    """Return what the command says of the fixed settings and of the hyp, in the form that they resolve to."""
    asked = {key: value for key, value in options.given().items() if key in ROLES and not ROLES[key].may_change}
    for key in ("cfg", "weights", "name"):  # paths, which may be spelt otherwise
        asked.pop(key, None)
    if options.imgsz:
        asked["imgsz"] = round_up(options.imgsz, saved.network.stride)
    elif options.tile:
        asked["tile"] = round_up(options.tile, saved.network.stride)
    if options.freeze:
        asked["frozen_layers"] = frozen_layers(options.freeze, saved.network)
    if options.batch_size == -1:
        del asked["batch_size"]

    has_anchors = bool(saved.network.head.spec.anchors)
    hyp = read_hyp(options.hyp, options.hyp_flags(), lambda: default_family(has_anchors))
    hyp_keys = set(hyp.written)
    if options.hyp is not None:  # a hyp file also says these by leaving them out
        hyp_keys |= {"loss", "box_loss", "recipe"}
    return asked | {key: value for key, value in hyp.to_dict().items() if key in hyp_keys}
