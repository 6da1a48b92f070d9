"""Run the PyPI package yolov5==7.0.14 offline on a current torch, as a baseline.

Usage: run_yolov5.py train|val|detect|export [YOLOv5's flags], or run_yolov5.py SCRIPT.py

Give it trusted checkpoints only: YOLOv5 unpickles them in full.
"""

import functools
import importlib
import os
import runpy
import sys
import types

import numpy as np
import torch
from packaging.version import parse
from PIL import ImageFont


def stand_in(name: str, **members: object) -> None:
    """Make `import name` give a module that has only these members."""
    module = types.ModuleType(name)
    vars(module).update(members)
    sys.modules[name] = module


def do_nothing(*_args: object, **_kwargs: object) -> None:
    """Take the place of a function that would use the network."""
    return


# Names that have left or changed in its libraries since its release.
stand_in("pkg_resources", parse_version=parse)
np.trapz = np.trapezoid
ImageFont.FreeTypeFont.getsize = lambda font, text: font.getbbox(text)[2:]
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"

torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)  # the default in its day
if any("openvino" in word for word in sys.argv):
    sys.modules["openvino.runtime"] = importlib.import_module("openvino")

# Everything that would install, upload or download.
stand_in("roboflow", Roboflow=None)
stand_in("roboflow.core.version", Version=object)
stand_in("ultralytics.utils.checks", check_requirements=do_nothing)
for tracker in ("wandb", "clearml", "comet_ml", "neptune"):
    sys.modules[tracker] = None

from yolov5.models import common, experimental, yolo  # noqa: E402
from yolov5.utils import downloads, general, plots  # noqa: E402

common.attempt_download_from_hub = downloads.attempt_download_from_hub = do_nothing
experimental.attempt_download = downloads.attempt_download = lambda file, *_a, **_k: str(file)
general.check_online = general.check_font = do_nothing
plots.check_pil_font = lambda font=None, size=10: ImageFont.load_default(size)

# Official checkpoints name these modules. Without the aliases their layers stay unfused and run slow.
sys.modules.update({"models": sys.modules["yolov5.models"], "models.common": common, "models.yolo": yolo})

torch.set_num_threads(len(os.sched_getaffinity(0)))  # by default it leaves one core unused

job = sys.argv.pop(1)
if job.endswith(".py"):
    runpy.run_path(job, run_name="__main__")
else:
    runpy.run_module(f"yolov5.{job}", run_name="__main__", alter_sys=True)
