"""The commands. Each imports its job only when run, so that --help and bad settings are answered at once."""

import importlib
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ioulab.cli.invocation import Invocation
from ioulab.hyp import read_hyp
from ioulab.options import CheckOptions, ConvertOptions, DetectOptions, TrainOptions, ValOptions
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
    from ioulab.training.job import open_run

    run = open_run(options)
    plugins = ("--plugin", *options.plugin) if options.plugin else ()
    if not run.setup.pretrained and options.data and not options.resume:
        arguments = [*invocation.arguments, "--weights", fine_tuning_weights(options.cfg)]
        log.info("From scratch. Fine-tuning often does better:\n  %s", invocation.command("train", *arguments))
    try:
        result = run.train()
    except (KeyboardInterrupt, OSError):
        if run.folder.last.exists():
            log.info("\nTo continue:\n  %s", invocation.command("train", "--resume", run.folder.last, *plugins))
        raise
    log.info("\nTry next:")
    skip_bad = ("--skip-bad",) if run.settings.skip_bad else ()
    log.info("  %s", invocation.command("val", "--weights", result.best, *plugins, *skip_bad))
    log.info("  %s", invocation.command("detect", "--weights", result.best, "--source", result.sample_source, *plugins))


def fine_tuning_weights(cfg: Path | None) -> str:
    size = re.match(r"yolov5[nsmlx]6?", cfg.name if cfg else "")
    return f"{size[0] if size else 'yolov5n'}.pt"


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
