"""Ultralytics as a baseline. Usage: run_ultralytics.py train|export|predict model=FILE KEY=VALUE ..."""

import os
import sys

import torch
import yaml
from ultralytics import YOLO

mode, settings = (
    sys.argv[1],
    {key: yaml.safe_load(value) for key, value in (word.split("=", 1) for word in sys.argv[2:])},
)
model = YOLO(settings.pop("model"), task="detect")
if mode == "train":
    model.add_callback(
        "on_train_start", lambda _: torch.set_num_threads(len(os.sched_getaffinity(0)))
    )  # it spares a core
    model.train(pretrained=False, cache="ram", **settings)
elif mode == "export":
    model.export(**settings)
else:
    for _ in model.predict(stream=True, save=True, **settings):
        pass
