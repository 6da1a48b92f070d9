"""train.py: opening a new run or a stopped one."""

from collections.abc import Callable
from pathlib import Path

import torch

from ioulab.config.options.training import TrainOptions
from ioulab.plugins import load_plugins
from ioulab.system.devices import choose_device
from ioulab.system.run_folders import make_run_folder
from ioulab.training import startup_log
from ioulab.training.auto_settings import choose_threads
from ioulab.training.checkpointer import SavedRun
from ioulab.training.ddp import SINGLE_PROCESS, DistContext
from ioulab.training.default_family import read_hyp_for_model
from ioulab.training.initial_weights import initial_network
from ioulab.training.inputs import RunInputs, TrainingData, read_inputs
from ioulab.training.pretrained import levels_with_weights
from ioulab.training.resolve import resolve_spec
from ioulab.training.resume import find_last_checkpoint, read_dataset_again, resumed_settings, resumed_spec
from ioulab.training.run import Run
from ioulab.training.run_folder import OUTPUTS, RunFolder
from ioulab.training.spec import RunSpec


def open_run(options: TrainOptions, dist: DistContext = SINGLE_PROCESS) -> Run:
    """Open the run that a command asks for: a new one in a new folder, or with --resume a stopped one in its own."""
    load_plugins(options.plugin)
    return _open_stopped_run(options, dist) if options.resume else _open_new_run(options, dist)


def _open_new_run(options: TrainOptions, dist: DistContext) -> Run:
    device = choose_device(dist.device or options.device)
    with dist.local_main_first():  # which may download the weights
        hyp = read_hyp_for_model(options.hyp, options)
    startup_log.log_device_and_loss(hyp, device, choose_threads(options, dist))
    with dist.local_main_first():
        inputs = read_inputs(options.data, options.weights, options.skip_bad, options.single_cls)
    startup_log.log_dataset(inputs.dataset)
    spec = resolve_spec(options, hyp, inputs, device, dist)
    startup_log.log_idle_settings(spec, len(inputs.dataset.names), options.given())
    return start_run(
        spec, inputs, lambda: make_run_folder(options.project, options.name, options.exist_ok, OUTPUTS), dist
    )


def _open_stopped_run(options: TrainOptions, dist: DistContext) -> Run:
    saved = SavedRun.read(dist.broadcast(lambda: find_last_checkpoint(options)), dist)
    settings = resumed_settings(options, saved, dist)
    startup_log.log_device_and_loss(saved.hyp, torch.device(settings.device), settings.threads)
    with dist.local_main_first():
        inputs = read_dataset_again(settings, saved)
    startup_log.log_dataset(inputs.dataset)
    return continue_run(resumed_spec(options, saved, settings, inputs.dataset), inputs, saved, dist)


def start_run(
    spec: RunSpec, inputs: RunInputs, make_folder: Callable[[], Path], dist: DistContext = SINGLE_PROCESS
) -> Run:
    """Start a run from its spec. The folder is made last, so that a refused run leaves none."""
    data = TrainingData.build(spec, inputs, dist)
    startup_log.log_recipe(spec, data)
    startup_log.warn_of_small_boxes(data.train_images)
    network = initial_network(spec, inputs, data)
    if spec.is_pretrained:
        spec = spec.with_settings(loaded_levels=levels_with_weights(network, inputs.pretrained))
    startup_log.log_model(spec, network)
    data.fill_caches(dist)
    return Run(spec, data, network, RunFolder(dist.broadcast(make_folder)), dist)


def continue_run(spec: RunSpec, inputs: RunInputs, saved: SavedRun, dist: DistContext = SINGLE_PROCESS) -> Run:
    """Continue a run from its last finished epoch."""
    spec = spec.with_settings(loaded_levels=saved.settings.loaded_levels)
    data = TrainingData.build(spec, inputs, dist)
    startup_log.log_recipe(spec, data)
    startup_log.log_model(spec, saved.network)
    data.fill_caches(dist)
    return Run(spec, data, saved.network, saved.folder, dist, saved)
