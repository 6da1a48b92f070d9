"""What all runs of a study or a search share: the inputs, the resolved settings, the devices and the folder."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ioulab import __version__
from ioulab.checkpoints.checkpoint import Checkpoint
from ioulab.config.options.training import CompareOptions, TrainOptions
from ioulab.datasets.held_out import with_held_out_val, with_ungrouped_val
from ioulab.datasets.records import Dataset
from ioulab.errors import IoULabError
from ioulab.study import format1
from ioulab.study.arm_specs import read_checkpoints, resolve_arms, try_first_runs
from ioulab.study.arms import Arm
from ioulab.study.capacity import batch_fits
from ioulab.study.code import Code
from ioulab.study.store import FORMAT_KEY, StudyFolder, StudyRecord, StudyStore
from ioulab.system.devices import has_bfloat16, several_devices
from ioulab.system.machine import cores
from ioulab.training import startup_log
from ioulab.training.ddp import is_under_torchrun
from ioulab.training.inputs import read_inputs
from ioulab.training.spec import ROLES, RunSpec, digest_of

log = logging.getLogger(__name__)
StudyOptions = CompareOptions | TrainOptions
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
    """A study's inputs and each arm's resolved spec, from which the arm's runs differ in their seed alone."""

    options: StudyOptions
    dataset: Dataset
    checkpoints: dict[str, Checkpoint]  # that the arms start from, by their settings' `weights`
    specs: list[RunSpec]  # by arm
    devices: list[torch.device]
    code: Code
    has_cfg: bool  # the command or an arm names a model yaml

    @classmethod
    def resolve(cls, options: StudyOptions, arms: Sequence[Arm], runs: int, store: StudyStore) -> StudyContext:
        """Read the inputs, and resolve the settings of that many runs."""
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
        checkpoints = read_checkpoints(options, arms)
        dataset = read_inputs(options.data, None, options.skip_bad, options.single_cls, divide).dataset
        startup_log.log_dataset(dataset)

        run_options = _with_machine_defaults(options, runs, gpus_are_elsewhere)
        probed_device = torch.device("cpu") if gpus_are_elsewhere else devices[0]
        specs = resolve_arms(run_options, arms, dataset, checkpoints, probed_device)
        specs = [spec.with_settings(device=str(devices[0]), ungrouped_split=is_ungrouped) for spec in specs]
        try_first_runs(arms, specs, dataset, checkpoints)
        has_cfg = any(arm.applied_to(options).cfg for arm in arms)
        return cls(options, dataset, checkpoints, specs, devices, Code.read(specs[0].plugins), has_cfg)

    @property
    def spec(self) -> RunSpec:
        """Return the first arm's spec. Its machine settings are those of all arms."""
        return self.specs[0]

    @property
    def local_device(self) -> torch.device:
        """Return the device on which this process can measure a network. A cluster's login node has no GPU."""
        return torch.device("cpu") if self.options.cluster == "slurm" else self.devices[0]

    def format1_key(self, spec: RunSpec, *more: object) -> str:
        """Give the key under which release 0.2.0 stored the run."""
        return format1.run_key(spec, self.has_cfg, *more)

    def machine_settings(self) -> dict[str, Any]:
        """Return the settings that follow the machine, which a study keeps from its start."""
        return {name: getattr(self.spec.settings, name) for name in MACHINE_SETTINGS}

    def choose_folder(
        self,
        store: StudyStore,
        contents: Callable[[Sequence[RunSpec], KeyOf], list[str]],
        suits_code: Callable[[StudyFolder, StudyContext], bool],
    ) -> tuple[StudyFolder, StudyContext]:
        """Return the folder to write to, and the context with the settings that an earlier study there began with.

        `contents` lists the keys of all that this command asks for. An earlier folder is extended only if it holds
        nothing else, so that no result is overwritten, and if `suits_code` accepts the code that trained its runs.
        """
        for folder, record in store.own_folders():
            stored = set(record["contents"])
            key_of = self.format1_key if record[FORMAT_KEY] == 1 else current_key
            specs = self._specs_begun_in(record)
            wanted = set(contents(specs, key_of))
            specs_before_0_3 = [spec.with_settings(spares_pretrained=False) for spec in specs]
            wanted_before_0_3 = set(contents(specs_before_0_3, key_of))
            if len(stored & wanted_before_0_3) > len(stored & wanted):
                specs = specs_before_0_3
                wanted = wanted_before_0_3
            continued = dataclasses.replace(self, specs=specs)
            new_arms = [spec for spec in specs if key_of(spec) not in stored]
            if stored & wanted and not all(map(self._has_room_for, new_arms)):
                log.info("A new arm does not fit the memory with the settings of %s, so all get others.", folder.path)
                wanted = set()
            if stored <= wanted and suits_code(folder, continued):
                continued._warn_of_emulation(folder)
                return folder, continued
            if store.exist_ok and store.kind == "search":
                raise IoULabError(f"{folder.path} holds a search with other settings, data or code. Change --name.")
            if store.names_one_folder:
                return (folder if store.exist_ok else store.new_folder()), (continued if stored & wanted else self)
        return store.new_folder(), self

    def _specs_begun_in(self, record: StudyRecord) -> list[RunSpec]:
        """Return the specs with an earlier study's value for each setting that both commands left automatic."""
        saved = format1.machine_settings(record["automatic"]) if record[FORMAT_KEY] == 1 else record["automatic"]
        saved = saved | {"ungrouped_split": _has_ungrouped_split(record)}
        commands = (self.options.to_dict(), record["options"])
        left_open = [name for name in MACHINE_SETTINGS if all(command.get(name) in (None, -1) for command in commands)]
        kept = {name: saved[name] for name in left_open}
        specs = [spec.with_settings(**kept) for spec in self.specs]
        # Compiling needs one input shape.
        return [
            spec.with_settings(compile=False) if spec.settings.rect or spec.settings.multi_scale else spec
            for spec in specs
        ]

    def _has_room_for(self, spec: RunSpec) -> bool:
        """Tell whether an arm fits the device with the batch size and the cache that it takes from an earlier study."""
        own = self.spec.settings
        needs_more = spec.settings.batch_size > own.batch_size or (
            spec.settings.cache == "device" and own.cache != "device"
        )
        return not needs_more or batch_fits(spec, self.dataset, self.local_device)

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


def _with_machine_defaults(options: StudyOptions, runs: int, gpus_are_elsewhere: bool) -> StudyOptions:
    """Return the options with the threads, and the like, that suit that many runs."""
    # The threads never follow --jobs, which must change no result.
    threads = min(max(cores() // runs, 1), torch.get_num_threads())
    defaults: dict[str, Any] = dict(UNSEEN_GPU) if gpus_are_elsewhere else {"threads": threads}
    return dataclasses.replace(
        options, **{key: value for key, value in defaults.items() if getattr(options, key) is None}
    )
