"""What all runs of a study or a search share: the inputs, the resolved settings, the devices and the folder."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ioulab import __version__
from ioulab.config.hyp import Hyp
from ioulab.config.options.training import CompareOptions, TrainOptions
from ioulab.datasets.held_out import with_held_out_val, with_ungrouped_val
from ioulab.errors import IoULabError
from ioulab.plugins import block_plugins, check_defined_in_files, loss_plugins
from ioulab.study import format1
from ioulab.study.code import Code
from ioulab.study.store import FORMAT_KEY, StudyFolder, StudyRecord, StudyStore
from ioulab.system.concurrency import quietly
from ioulab.system.devices import has_bfloat16, several_devices
from ioulab.system.machine import cores
from ioulab.training import startup_log
from ioulab.training.auto_settings import choose_epochs
from ioulab.training.ddp import is_under_torchrun
from ioulab.training.initial_weights import initial_network
from ioulab.training.inputs import RunInputs, TrainingData, read_inputs, with_dataset_digest
from ioulab.training.resolve import resolve_spec
from ioulab.training.spec import ROLES, RunSpec, digest_of

log = logging.getLogger(__name__)
StudyOptions = CompareOptions | TrainOptions
VALIDATIONS = 10  # per run, for its learning curve
UNSEEN_GPU = {"threads": 1, "precision": "float16", "workers": 8}  # what suits any GPU of a cluster
MACHINE_SETTINGS = tuple(name for name, role in ROLES.items() if role.follows_machine)


class KeyOf(Protocol):
    """Gives a run's key in one format of study. `more` is whatever else the key has to tell apart."""

    def __call__(self, spec: RunSpec, *more: object) -> str: ...


def current_key(spec: RunSpec, *more: object) -> str:
    """Give the key in this release's format."""
    return digest_of(spec.key, *more) if more else spec.key


@dataclass(frozen=True)
class StudyContext:
    """A study's inputs and its one resolved spec, from which each run differs in its hyp and its seed alone."""

    options: StudyOptions
    inputs: RunInputs
    spec: RunSpec
    devices: list[torch.device]
    code: Code

    @classmethod
    def resolve(cls, options: StudyOptions, hyps: Sequence[Hyp], runs: int, store: StudyStore) -> StudyContext:
        """Read the inputs, and resolve the settings of that many runs. The first hyp chooses the batch size."""
        if is_under_torchrun():
            raise IoULabError("a study or a search spreads its own runs over the devices. Start it without torchrun.")
        if options.cluster:
            from ioulab.study.slurm import check_cluster

            check_cluster(options)
        # A login node has no GPU to ask, and each job's own GPU is its first.
        gpus_are_elsewhere = options.cluster == "slurm" and (options.device or "").startswith("cuda")
        devices = [torch.device("cuda")] if gpus_are_elsewhere else several_devices(options.device)
        log.info("IoULab %s, torch %s", __version__, torch.__version__)
        is_ungrouped = bool(store.resumed and _has_ungrouped_split(store.resumed.read(store.kind)))
        divide = with_ungrouped_val if is_ungrouped else with_held_out_val
        inputs = read_inputs(options.data, options.weights, options.skip_bad, options.single_cls, divide)
        startup_log.log_dataset(inputs.dataset)

        run_options = _run_options(options, runs, gpus_are_elsewhere)
        spec = resolve_spec(run_options, hyps[0], inputs, torch.device("cpu") if gpus_are_elsewhere else devices[0])
        spec = with_dataset_digest(
            spec.with_settings(device=str(devices[0]), ungrouped_split=is_ungrouped), inputs.dataset
        )
        plugin_files = [*block_plugins(spec.model), *(file for hyp in hyps for file in loss_plugins(hyp.loss))]
        check_defined_in_files(plugin_files, options.plugin)
        _try_first_run(spec, inputs)
        return cls(options, inputs, spec, devices, Code.read(spec.plugins))

    def format1_key(self, spec: RunSpec, *more: object) -> str:
        """Give the key under which release 0.2.0 stored the run."""
        return format1.run_key(spec, self.options.cfg is not None, *more)

    def machine_settings(self) -> dict[str, Any]:
        """Return the settings that follow the machine, which a study keeps from its start."""
        return {name: getattr(self.spec.settings, name) for name in MACHINE_SETTINGS}

    def choose_folder(
        self,
        store: StudyStore,
        contents: Callable[[RunSpec, KeyOf], list[str]],
        suits_code: Callable[[StudyFolder, StudyContext], bool],
    ) -> tuple[StudyFolder, StudyContext]:
        """Return the folder to write to, and the context with the settings that an earlier study there began with.

        `contents` lists the keys of all that this command asks for. An earlier folder is extended only if it holds
        nothing else, so that no result is overwritten, and if `suits_code` accepts the code that trained its runs.
        """
        for folder, record in store.own_folders():
            continued = dataclasses.replace(self, spec=self._spec_begun_in(record))
            stored = set(record["contents"])
            wanted = set(contents(continued.spec, self.format1_key if record[FORMAT_KEY] == 1 else current_key))
            if stored <= wanted and suits_code(folder, continued):
                continued._warn_of_emulation(folder)
                return folder, continued
            if store.exist_ok and store.kind == "search":
                raise IoULabError(f"{folder.path} holds a search with other settings, data or code. Change --name.")
            if store.names_one_folder:
                return (folder if store.exist_ok else store.new_folder()), (continued if stored & wanted else self)
        return store.new_folder(), self

    def _spec_begun_in(self, record: StudyRecord) -> RunSpec:
        """Return the spec with an earlier study's value for each setting that both commands left automatic."""
        saved = format1.machine_settings(record["automatic"]) if record[FORMAT_KEY] == 1 else record["automatic"]
        saved = saved | {"ungrouped_split": _has_ungrouped_split(record)}
        commands = (self.options.to_dict(), record["options"])
        left_open = [name for name in saved if all(command.get(name) in (None, -1) for command in commands)]
        return self.spec.with_settings(**{name: saved[name] for name in left_open})

    def _warn_of_emulation(self, folder: StudyFolder) -> None:
        is_here = self.options.cluster != "slurm"
        was_inherited = self.spec.settings.precision == "bfloat16" and not self.options.precision
        if is_here and was_inherited and not has_bfloat16(self.devices[0]):
            log.warning(
                "The study in %s began in bfloat16, and all its runs must be alike. This device emulates that slowly. "
                "To start again in a faster precision, give another --name.",
                folder.path,
            )


def _has_ungrouped_split(record: StudyRecord) -> bool:
    """Tell whether a stored study holds images out as releases before 0.3.0 did, whose records do not say."""
    return bool(record["automatic"].get("ungrouped_split", True))


def _run_options(options: StudyOptions, runs: int, gpus_are_elsewhere: bool) -> StudyOptions:
    """Return the options with a study's own defaults, where they are not those of a single run."""
    # The threads never follow --jobs, which must change no result.
    threads = min(max(cores() // runs, 1), torch.get_num_threads())
    defaults: dict[str, Any] = dict(UNSEEN_GPU) if gpus_are_elsewhere else {"threads": threads}
    defaults["patience"] = 0  # stopping early would flatter a run, as picking its best epoch does
    defaults["val_period"] = 1 if options.patience else math.ceil(choose_epochs(options) / VALIDATIONS)
    changes = {key: value for key, value in defaults.items() if getattr(options, key) is None}
    weights = options.weights.absolute() if options.weights else None  # a job may start in another folder
    return dataclasses.replace(options, noplots=True, weights=weights, **changes)


def _try_first_run(spec: RunSpec, inputs: RunInputs) -> None:
    """Build a run's network, so that its errors and warnings come once, and before the study has a folder."""
    data = TrainingData.build(spec, inputs)
    startup_log.warn_of_small_boxes(data.train_images)
    with quietly(logging.WARNING):
        network = initial_network(spec, inputs, data)
    startup_log.log_model(spec, network)
