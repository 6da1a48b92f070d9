"""A tiny checkpoint in YOLOv5's form, and what it must predict.

The classes here have YOLOv5's module paths and attribute names, and no code. `predict` follows the published diagrams.
"""

import sys
import types
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

STRIDES = (8, 16)
ANCHORS = [[(8, 12), (20, 16)], [(32, 48), (64, 40)]]  # as if refitted in training: the yaml has others
YAML = {
    "nc": 80,
    "ch": 3,
    "depth_multiple": 0.5,
    "width_multiple": 0.5,
    "anchors": [[1, 1, 2, 2], [3, 3, 4, 4]],
    "backbone": [
        [-1, 1, "Focus", [16, 3]],
        [-1, 1, "Conv", [16, 6, 2, 2]],
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 4, "C3", [32]],
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 1, "SPPF", [32, 3]],
    ],
    "head": [
        [-1, 1, "nn.Upsample", ["None", 2, "nearest"]],
        [[-1, 3], 1, "Concat", [1]],
        [-1, 2, "C3", [48, False]],
        [[8, 5], 1, "Detect", ["nc", "anchors"]],
    ],
}
MODULES = {name: types.ModuleType(name) for name in ("models", "models.common", "models.yolo")}


def pickled(class_name, **attributes):
    """Return a module of the class that a pickle would call models.common.NAME or models.yolo.NAME."""
    home = MODULES["models.yolo" if class_name.startswith("Detect") else "models.common"]
    if not hasattr(home, class_name):
        setattr(home, class_name, type(class_name, (nn.Module,), {"__module__": home.__name__}))
    module = getattr(home, class_name)()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def random_conv(channels_in, channels, kernel, stride, groups=1):
    """Return a convolution and its BatchNorm, as if trained."""
    norm = nn.BatchNorm2d(channels, eps=1e-3)
    for tensor in (norm.weight, norm.running_var):
        nn.init.uniform_(tensor, 0.7, 1.5)
    for tensor in (norm.bias, norm.running_mean):
        nn.init.normal_(tensor, std=0.2)
    convolution = nn.Conv2d(channels_in, channels, kernel, stride, (kernel - 1) // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(convolution.weight)
    return convolution, norm


def build(activation=nn.SiLU, names=("cat", "dog"), seed=0):
    """Return the model of `YAML` with random weights, in float16 as YOLOv5 stores it."""

    def conv(channels_in, channels, kernel=1, stride=1):
        convolution, norm = random_conv(channels_in, channels, kernel, stride)
        return pickled("Conv", conv=convolution, bn=norm, act=activation())

    def c3(channels_in, channels, repeats, add):
        half = channels // 2
        chain = [pickled("Bottleneck", cv1=conv(half, half), cv2=conv(half, half, 3), add=add) for _ in range(repeats)]
        parts = {"cv1": conv(channels_in, half), "cv2": conv(channels_in, half), "cv3": conv(channels, channels)}
        return pickled("C3", m=nn.Sequential(*chain), **parts)

    torch.manual_seed(seed)
    stride = torch.tensor(STRIDES, dtype=torch.float32)
    head = pickled("Detect", nc=2, m=nn.ModuleList(nn.Conv2d(channels, 2 * 7, 1) for channels in (24, 16)))
    head.register_buffer("anchors", torch.tensor(ANCHORS) / stride[:, None, None])
    layers = nn.Sequential(
        pickled("Focus", conv=conv(12, 8, 3)),
        conv(8, 8, 6, 2),
        conv(8, 16, 3, 2),
        c3(16, 16, 2, add=True),
        conv(16, 16, 3, 2),
        pickled("SPPF", cv1=conv(16, 8), cv2=conv(32, 16), m=nn.MaxPool2d(3, 1, 1)),
        nn.Upsample(None, 2, "nearest"),
        pickled("Concat", d=1),
        c3(32, 24, 1, add=False),
        head,
    )
    return pickled("DetectionModel", model=layers, yaml=YAML, stride=stride, names=names).half().eval()


def save(path, **content):
    with mock.patch.dict(sys.modules, MODULES):
        torch.save(content, path)
    return path


def run(block, x):
    match type(block).__name__:
        case "Conv":
            return block.act(block.bn(block.conv(x)))
        case "Focus":  # the pixels of each 2 x 2 patch go down the first column, and then down the second
            by_position = functional.pixel_unshuffle(x, 2).unflatten(1, (-1, 4))[:, :, [0, 2, 1, 3]]
            return run(block.conv, by_position.transpose(1, 2).flatten(1, 2))
        case "C3":
            main = run(block.cv1, x)
            for bottleneck in block.m:
                change = run(bottleneck.cv2, run(bottleneck.cv1, main))
                main = main + change if bottleneck.add else change
            return run(block.cv3, torch.cat((main, run(block.cv2, x)), 1))
        case "SPPF":  # pooling again and again over 3 pixels is pooling once over 3, 5 and 7
            x = run(block.cv1, x)
            pyramid = [functional.max_pool2d(x, window, 1, window // 2) for window in (1, 3, 5, 7)]
            return run(block.cv2, torch.cat(pyramid, 1))


@torch.no_grad()
def predict(model, image):
    """Return a (1, 3, height, width) image's rows of cx, cy, w, h and probabilities, by level, anchor and cell."""
    layers = model.float().model
    fine = image
    for block in layers[:4]:
        fine = run(block, fine)
    coarse = run(layers[5], run(layers[4], fine))
    fine = run(layers[8], torch.cat((layers[6](coarse), fine), 1))
    rows = []
    for features, conv, stride, anchors in zip((fine, coarse), layers[9].m, STRIDES, ANCHORS, strict=True):
        for values, (width, height) in zip(conv(features)[0].sigmoid().split(7), anchors, strict=True):
            for row in range(values.shape[1]):
                for column in range(values.shape[2]):
                    x, y, w, h, *probabilities = values[:, row, column].tolist()
                    centre = [(column + 2 * x - 0.5) * stride, (row + 2 * y - 0.5) * stride]
                    rows.append([*centre, width * 4 * w**2, height * 4 * h**2, *probabilities])
    return rows
