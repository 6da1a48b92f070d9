"""Setting a run up again from its last.pt."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch

from ioulab.checkpoint import Model, model_of, read_checkpoint
from ioulab.datasets.records import Dataset, fingerprint, images_digest
from ioulab.devices import choose_device, has_bfloat16, training_precision, why_unusable
from ioulab.errors import IoULabError, SettingError
from ioulab.framing import round_up
from ioulab.hyp import Hyp, build_hyp, read_hyp
from ioulab.machine import cores
from ioulab.models.spec import ModelSpec, read_spec
from ioulab.options.training import LATEST, TrainOptions
from ioulab.training.automatic import (
    cached_bytes,
    check_ranks,
    fits_device_cache,
    frozen_rows,
    threads_of,
    wants_compiling,
)
from ioulab.training.ranks import Ranks
from ioulab.training.run_folder import latest_run
from ioulab.training.settings import RunSettings
from ioulab.training.setup import Loaded, Setup, announce, training_dataset

log = logging.getLogger(__name__)
MAY_CHANGE = (
    "data",
    "device",
    "precision",
    "workers",
    "cache",
    "noplots",
    "nosave",
    "save_period",
    "patience",
    "threads",
    "val_period",
    "sync_bn",
    "compile",
)


def last_checkpoint(options: TrainOptions) -> Path:
    if options.resume == LATEST:
        return latest_run(options.project, options.given().get("name")).last
    path = Path(options.resume or "").expanduser()
    if (path / "study.json").exists():
        raise IoULabError(f"{path} is a study's or a search's. Resume it with compare, or with --evolve.")
    return path / "weights" / "last.pt" if path.is_dir() else path


def resume(options: TrainOptions, last: Path, loaded: Loaded | None, ranks: Ranks) -> tuple[Setup, dict[str, Any]]:
    """The setup, and the run's saved record. The first command's options may be given again, but not changed."""
    content = ranks.from_first(lambda: read_checkpoint(last))
    record = content.get("run", {})
    if "history" not in record or last.parent.name != "weights":
        raise IoULabError(f"{last} is not the weights/last.pt of an IoULab run. To start a run from it, use --weights.")
    hyp, model, saved = _saved_hyp(record, last), model_of(content, last), RunSettings(**record["settings"])
    given = options.given()
    for key in _changed(options, given, hyp, model, saved):
        raise IoULabError(
            f"--resume keeps the run's settings, and this command changes '{key}'. "
            f"Leave that out, or start a new run with --weights {last}."
        )
    run = _on_this_machine(saved, options, ranks)
    announce(hyp, torch.device(run.device), run.threads)
    if not options.data and not Path(run.data).exists():
        raise IoULabError(f"the run's dataset is no longer at {run.data}. Give its new place with --data.")
    with ranks.one_per_machine_first():
        dataset, decoded = loaded or Loaded(training_dataset(Path(run.data), run.skip_bad, run.single_cls))
    saved_digest = record.get("images_digest")
    if fingerprint(dataset) != record["fingerprint"] or (saved_digest and saved_digest != images_digest(dataset)):
        raise IoULabError(
            f"{run.data} has other images or labels than the run began with. "
            f"Restore them, or start a new run with --weights {last}."
        )
    run = dataclasses.replace(run, data=str(dataset.source))
    if not options.cache:
        run = _with_cache_that_fits(run, dataset)
    setup = Setup(hyp, run, dataclasses.replace(model, data=dataset.source), dataset, bool(run.weights), decoded, ranks)
    setup.describe()
    return setup, record


def _on_this_machine(saved: RunSettings, options: TrainOptions, ranks: Ranks) -> RunSettings:
    """Return the saved settings, with those chosen again that do not suit this machine and that the user left open."""
    given = {key: value for key, value in options.given().items() if key in MAY_CHANGE}
    run = dataclasses.replace(saved, **given)
    saved_device = None if why_unusable(torch.device(saved.device)) else saved.device
    device = choose_device(ranks.device or options.device or saved_device)
    check_ranks(run.batch_size, options.sync_bn, device, ranks)
    is_other_type = device.type != torch.device(saved.device).type
    changes: dict[str, Any] = {
        "device": str(device),
        "ranks": ranks.count,
        "sync_bn": run.sync_bn and device.type == "cuda",
        "compile": saved.compile and not is_other_type,
    }
    if options.compile:
        changes["compile"] = wants_compiling(options.compile, saved.rect or saved.multi_scale)
    if is_other_type and run.cache == "device" and not options.cache:
        changes["cache"] = "ram"
    would_emulate = run.precision == "bfloat16" and not has_bfloat16(device)
    if (is_other_type or would_emulate) and not options.precision:
        changes["precision"] = training_precision(device)
        log.info("The run began on another device. On %s it goes on in %s.", device, changes["precision"])
    # Sums differ in their last bits with the threads, so a run keeps its number where the machine has as many.
    if saved.ranks != ranks.count or saved.threads * ranks.count_here > max(cores(), torch.get_num_threads()):
        changes["threads"] = threads_of(options, ranks)
    return dataclasses.replace(run, **changes)


def _with_cache_that_fits(run: RunSettings, dataset: Dataset) -> RunSettings:
    """Move the images back to main memory if this GPU is too small to keep them."""
    device = torch.device(run.device)
    if (
        run.cache == "device"
        and device.type == "cuda"
        and not fits_device_cache(cached_bytes(dataset, run.framing), device)
    ):
        return dataclasses.replace(run, cache="ram")
    return run


def _saved_hyp(record: dict[str, Any], last: Path) -> Hyp:
    try:
        return build_hyp(record["hyp"])
    except SettingError:
        if not record["loss_plugins"]:
            raise
        files = " ".join(record["loss_plugins"])
        raise IoULabError(f"{last} trains with a loss from {files}. If you trust it, add --plugin {files}.") from None


def _changed(options: TrainOptions, given: dict[str, Any], hyp: Hyp, model: Model, run: RunSettings) -> list[str]:
    """The keys to which the command gives other values than the run has."""
    has = dataclasses.asdict(run) | hyp.plain()
    wants = {
        key: value for key, value in given.items() if key in has and key not in (*MAY_CHANGE, "cfg", "weights", "name")
    }
    asked = read_hyp(options.hyp, options.hyp_flags())
    implied = () if options.hyp is None else ("loss", "box_loss", "recipe")
    wants |= {key: value for key, value in asked.plain().items() if key in (*asked.written, *implied)}
    if options.imgsz:
        wants["imgsz"] = round_up(options.imgsz, model.network.stride)
    if options.tile and not options.imgsz:
        wants["tile"] = round_up(options.tile, model.network.stride)
    if options.freeze:
        wants["frozen_rows"] = frozen_rows(options.freeze, model.network)
    if options.batch_size == -1:
        del wants["batch_size"]
    if options.cfg and _shape(read_spec(options.cfg)) != _shape(model.network.spec):
        wants["cfg"] = None
    if options.weights and options.weights.name not in (Path(run.weights).name, "last.pt"):
        wants["weights"] = None
    return [key for key, value in wants.items() if value != has.get(key)]


def _shape(spec: ModelSpec) -> object:
    return spec.rows, spec.header
