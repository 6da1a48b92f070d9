"""Train Ultralytics' nano model from scratch, as a baseline. Usage: run_ultralytics.py KEY=VALUE ..."""

import os
import sys

import torch
import yaml
from ultralytics import YOLO

settings = {key: yaml.safe_load(value) for key, value in (word.split("=", 1) for word in sys.argv[1:])}
model = YOLO(settings.pop("model", "yolo11n.yaml"))
model.add_callback("on_train_start", lambda _: torch.set_num_threads(len(os.sched_getaffinity(0))))  # it spares a core
model.train(pretrained=False, cache="ram", **settings)
