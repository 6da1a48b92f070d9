"""The commands. Each imports its job only when run, so that --help and bad settings are answered at once."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from ioulab.cli.invocation import Invocation
from ioulab.hyp import read_hyp
from ioulab.options import DetectOptions, TrainOptions, ValOptions
from ioulab.schema import Settings

log = logging.getLogger(__name__)


class Command(NamedTuple):
    summary: str
    options: type[Settings]
    run: Callable[[Any, Invocation], int]


def _train(options: TrainOptions, invocation: Invocation) -> int:
    hyp = read_hyp(options.hyp, options.hyp_flags())
    from ioulab.training.job import run_training

    result = run_training(options, hyp)
    log.info("\nTry next:")
    log.info("  %s", invocation.command("val", "--weights", result.best))
    log.info("  %s", invocation.command("detect", "--weights", result.best, "--source", result.sample_source))
    return 0


def _val(options: ValOptions, _invocation: Invocation) -> int:
    from ioulab.evaluation.job import run_validation

    run_validation(options)
    return 0


def _detect(options: DetectOptions, _invocation: Invocation) -> int:
    from ioulab.inference.job import run_detection

    run_detection(options)
    return 0


COMMANDS = {
    "train": Command("Train a detector with the loss that a hyp file names.", TrainOptions, _train),
    "val": Command("Score checkpoints with COCO's mAP.", ValOptions, _val),
    "detect": Command("Find objects in images.", DetectOptions, _detect),
}
