"""The commands. Each imports its job only when run, so that --help and bad settings are answered at once."""

import importlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from ioulab.cli.flags import flags_for
from ioulab.cli.invocation import Invocation
from ioulab.config.hyp import check_hyp
from ioulab.config.options.common import DEFAULT_MODEL, ModelOptions
from ioulab.config.options.datasets import CheckOptions, ConvertOptions
from ioulab.config.options.detection import DetectOptions
from ioulab.config.options.exporting import ExportOptions
from ioulab.config.options.training import CompareOptions, SimulateOptions, TrainOptions
from ioulab.config.options.validation import ValOptions
from ioulab.plugins import load_plugins
from ioulab.schema import Settings
from ioulab.system.process import exit_with_parent
from ioulab.system.tables import printable

if TYPE_CHECKING:
    from ioulab.training.ddp import DistContext


log = logging.getLogger(__name__)


class Command(NamedTuple):
    """Holds a command's line for --help, its class of options, and the function that runs it."""

    summary: str
    options: type[Settings]
    run: Callable[[Any, Invocation], None]


def _train(options: TrainOptions, invocation: Invocation) -> None:
    load_plugins(options.plugin)
    check_hyp(options.hyp, options.hyp_flags())  # a mistake in it is reported before torch is imported
    from ioulab.training.ddp import needs_launching, process_group
    from ioulab.training.trainer import DivergedError

    if options.evolve:
        _evolve(options, options.evolve, invocation)
    elif options.device and needs_launching(options.device):
        from ioulab.cli.launch import launch_ranks

        launch_ranks(options.device)
    else:
        with process_group(options.device) as dist:
            if dist.world_size > 1:
                exit_with_parent()
            try:
                _train_once(options, invocation, dist)
            except (KeyboardInterrupt, DivergedError):
                if dist.is_main:  # every rank gets these errors, and only the main one reports them
                    raise
                raise SystemExit(1) from None


def _train_once(options: TrainOptions, invocation: Invocation, dist: "DistContext") -> None:
    from ioulab.training.job import open_run

    run = open_run(options, dist)
    if options.data and not run.spec.is_pretrained and not options.resume:
        _suggest_fine_tuning(options, invocation)
    plugins = _plugin_flags(options)
    has_device_list = "," in (options.device or "")
    devices = ("--device", options.device) if has_device_list else ()
    resume = invocation.command("train", "--resume", run.folder.last, *devices, *plugins)
    if dist.world_size > 1 and not has_device_list:
        resume += "  # under torchrun again, to keep the ranks"
    with _continued_by(resume, lambda: run.can_resume):
        result = run.train()
    log.info("\nTry next:")
    skip_bad = ("--skip-bad",) if run.settings.skip_bad else ()
    log.info("  %s", invocation.command("detect", "--weights", result.best, "--source", result.sample_source, *plugins))
    log.info("To see what limits this model:")
    log.info("  %s", invocation.command("val", "--weights", result.best, "--report", *plugins, *skip_bad))


def _suggest_fine_tuning(options: TrainOptions, invocation: Invocation) -> None:
    """Print the command that fine-tunes the released weights, if the model has any."""
    from ioulab.checkpoints.official import release_of

    base_model = (options.cfg or DEFAULT_MODEL).stem.partition("-")[0]  # yolov5n for yolov5n-se.yaml
    weights = f"{base_model}.pt"
    if release_of(weights):
        command = invocation.command("train", *invocation.arguments, "--weights", weights)
        log.info("From scratch. Fine-tuning often does better:\n  %s", command)


def _job(module: str, function: str) -> Callable[[Any, Invocation], None]:
    """Return a command's function that imports `ioulab.<module>` only when it is called."""

    def run(options: Any, _invocation: Invocation) -> None:
        getattr(importlib.import_module(f"ioulab.{module}"), function)(options)

    return run


def _compare(options: CompareOptions, invocation: Invocation) -> None:
    from ioulab.study.definition import define_study

    definition = define_study(options)  # a mistake in a hyp file is reported before torch is imported
    from ioulab.study.compare import Study
    from ioulab.study.store import WINNER

    study = Study(definition)
    plugins = _plugin_flags(options)
    reuse = ["--reuse"] if options.reuse else []
    with _continued_by(invocation.command("compare", "--resume", study.folder.path, *plugins, *reuse)):
        result = study.run(lambda repeating: invocation.command("compare", *flags_for(repeating)))
    winner = result.folder / WINNER
    if result.choice and result.has_learnt and winner.exists():
        export = invocation.command("export", "--weights", winner, "--include", "onnx", "--dynamic", *plugins)
        log.info("\n%s is a run of %s. To export it:\n  %s", WINNER, printable(result.choice.name), export)


def _val(options: ValOptions, invocation: Invocation) -> None:
    if options.report:
        from ioulab.diagnosis.job import run_diagnosis

        run_diagnosis(options, invocation.command)
    else:
        from ioulab.evaluation.job import run_validation

        run_validation(options)


def _check(options: CheckOptions, _invocation: Invocation) -> None:
    load_plugins(options.plugin)
    if options.weights:
        from ioulab.audit.job import run_audit

        run_audit(options, options.weights)
    else:
        from ioulab.datasets.check import run_check

        run_check(options)


def _evolve(options: TrainOptions, trials: int, invocation: Invocation) -> None:
    from ioulab.search.job import Search

    search = Search(options, trials)
    resume = invocation.command("train", "--evolve", trials, "--resume", search.folder.path, *_plugin_flags(options))
    with _continued_by(resume):
        confirming = search.run()
    log.info("To confirm it with fresh seeds:\n  %s", invocation.command("compare", *flags_for(confirming)))


@contextmanager
def _continued_by(command: str, is_possible: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """If the block is interrupted or fails, print the command that continues it."""
    try:
        yield
    except (KeyboardInterrupt, OSError, RuntimeError):  # the last is how a rank learns that another has died
        if is_possible():
            log.info("\nTo continue:\n  %s", command)
        raise


def _plugin_flags(options: ModelOptions) -> tuple[object, ...]:
    return ("--plugin", *options.plugin) if options.plugin else ()


COMMANDS = {
    "train": Command("Train a detector with the loss that a hyp file names.", TrainOptions, _train),
    "val": Command("Score checkpoints and exports with COCO's mAP, and say what limits one.", ValOptions, _val),
    "detect": Command(
        "Find objects in images, videos and streams.", DetectOptions, _job("inference.job", "run_detection")
    ),
    "compare": Command("Train several losses over several seeds, and say which is best.", CompareOptions, _compare),
    "export": Command(
        "Write a checkpoint for another runtime, and check it.", ExportOptions, _job("exporting.job", "run_export")
    ),
    "simulate": Command(
        "Show how box losses move a box to its target.", SimulateOptions, _job("simulation.job", "run_simulation")
    ),
    "check": Command("Report a dataset's faults, counts, box sizes and suspect labels.", CheckOptions, _check),
    "convert": Command("Write a dataset as COCO or YOLO.", ConvertOptions, _job("datasets.convert", "run_conversion")),
}
