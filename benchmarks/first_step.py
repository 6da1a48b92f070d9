"""Runs an ioulab command, and ends it when its first batch is ready to be trained on."""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ioulab.cli.main import main
from ioulab.system.process import tune_process

tune_process()  # as the command does before it imports torch

from ioulab.training.trainer import Trainer  # noqa: E402

Trainer.train_step = lambda *_: os._exit(0)
raise SystemExit(main())
