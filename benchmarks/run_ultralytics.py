"""Runs Ultralytics as a baseline. Usage: run_ultralytics.py train|val|export|predict model=FILE KEY=VALUE ..."""

import os
import sys

import torch
import yaml
from ultralytics import YOLO

mode = sys.argv[1]
settings = {}
for word in sys.argv[2:]:
    key, _, value = word.partition("=")
    settings[key] = yaml.safe_load(value)

model = YOLO(settings.pop("model"), task="detect")
if mode == "train":
    cores = len(os.sched_getaffinity(0))  # by default it leaves one core unused
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(cores))
    model.train(pretrained=False, cache="ram", **settings)
elif mode == "val":
    model.val(**settings)
elif mode == "export":
    model.export(**settings)
else:
    for _ in model.predict(stream=True, save=True, **settings):
        pass
