"""The commands. Each imports its job only when run, so that --help and bad settings are answered at once."""

import importlib
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from ioulab.cli.invocation import Invocation
from ioulab.hyp import read_hyp
from ioulab.options import DEFAULT_MODEL, CheckOptions, ConvertOptions, DetectOptions, TrainOptions, ValOptions
from ioulab.plugins import load_plugins
from ioulab.schema import Settings

log = logging.getLogger(__name__)


class Command(NamedTuple):
    summary: str
    options: type[Settings]
    run: Callable[[Any, Invocation], None]


def _train(options: TrainOptions, invocation: Invocation) -> None:
    load_plugins(options.plugin)
    read_hyp(options.hyp, options.hyp_flags())  # a mistake in it is reported before torch is imported
    from ioulab.checkpoint import OFFICIAL_RELEASE
    from ioulab.training.job import open_run

    run = open_run(options)
    plugins = ("--plugin", *options.plugin) if options.plugin else ()
    release = (options.cfg or DEFAULT_MODEL).stem.partition("-")[0] + ".pt"
    if OFFICIAL_RELEASE.fullmatch(release) and options.data and not (run.setup.pretrained or options.resume):
        arguments = [*invocation.arguments, "--weights", release]
        log.info("From scratch. Fine-tuning often does better:\n  %s", invocation.command("train", *arguments))
    try:
        result = run.train()
    except (KeyboardInterrupt, OSError):
        if run.can_resume:
            log.info("\nTo continue:\n  %s", invocation.command("train", "--resume", run.folder.last, *plugins))
        raise
    log.info("\nTry next:")
    skip_bad = ("--skip-bad",) if run.settings.skip_bad else ()
    log.info("  %s", invocation.command("val", "--weights", result.best, *plugins, *skip_bad))
    log.info("  %s", invocation.command("detect", "--weights", result.best, "--source", result.sample_source, *plugins))


def _job(module: str, function: str) -> Callable[[Any, Invocation], None]:
    def run(options: Any, _invocation: Invocation) -> None:
        getattr(importlib.import_module(f"ioulab.{module}"), function)(options)

    return run


COMMANDS = {
    "train": Command("Train a detector with the loss that a hyp file names.", TrainOptions, _train),
    "val": Command("Score checkpoints with COCO's mAP.", ValOptions, _job("evaluation.job", "run_validation")),
    "detect": Command("Find objects in images.", DetectOptions, _job("inference.job", "run_detection")),
    "check": Command("Report a dataset's faults, counts and box sizes.", CheckOptions, _job("check", "run_check")),
    "convert": Command("Write a dataset as COCO or YOLO.", ConvertOptions, _job("datasets.convert", "run_conversion")),
}
