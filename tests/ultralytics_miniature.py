"""A tiny checkpoint in Ultralytics' form, and what it must predict.

The classes here have Ultralytics' module paths and attribute names, and no code. `predict` follows the diagrams.
"""

import sys
import types
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from yolov5_miniature import random_conv

STRIDES = (8, 16)
NAMES = {0: "cat", 1: "dog"}
YAML = {
    "nc": 2,
    "scales": {"s": [1, 1, 1024], "n": [0.5, 0.5, 512]},
    "scale": "n",
    "yaml_file": "mine.yaml",
    "channels": 3,
    "backbone": [
        [-1, 1, "Conv", [32, 9, 8]],
        [-1, 4, "C2f", [32, True]],
        [-1, 2, "C3k2", [32, False, 0.25]],
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 2, "C3k2", [32, True]],
        [-1, 1, "SPPF", [32, 3]],
        [-1, 2, "C2PSA", [1024]],
    ],
    "head": [[-1, 1, "C3k2", [32, True, 0.5, True]], [[2, 7], 1, "Detect", ["nc"]]],
}
MODULES = {}


def pickled(class_name, home="ultralytics.nn.modules.block", **attributes):
    """Return a module of the class that a pickle would call HOME.NAME."""
    for length in range(1, home.count(".") + 2):
        package = ".".join(home.split(".")[:length])
        MODULES.setdefault(package, types.ModuleType(package))
    if not hasattr(MODULES[home], class_name):
        setattr(MODULES[home], class_name, type(class_name, (nn.Module,), {"__module__": home}))
    module = getattr(MODULES[home], class_name)()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def conv(channels_in, channels, kernel=1, stride=1, groups=1, act=nn.SiLU):
    convolution, norm = random_conv(channels_in, channels, kernel, stride, groups)
    convolution.weight.data *= 0.6
    return pickled("Conv", "ultralytics.nn.modules", conv=convolution, bn=norm, act=act())  # the first releases' path


def bottleneck(channels, hidden):
    return pickled("Bottleneck", cv1=conv(channels, hidden, 3), cv2=conv(hidden, channels, 3), add=True)


def split_block(name, channels_in, hidden, members):
    return pickled(name, cv1=conv(channels_in, 2 * hidden), cv2=conv((2 + len(members)) * hidden, 16), m=members)


def psa_block(channels, heads):
    attention = pickled(
        "Attention",
        num_heads=heads,
        key_dim=channels // heads // 2,
        qkv=conv(channels, 2 * channels, act=nn.Identity),
        proj=conv(channels, channels, act=nn.Identity),
        pe=conv(channels, channels, 3, groups=channels, act=nn.Identity),
    )
    ffn = nn.Sequential(conv(channels, 2 * channels), conv(2 * channels, channels, act=nn.Identity))
    return pickled("PSABlock", attn=attention, ffn=ffn, add=True)


def detect(bins, separable, two_heads, class_width):
    def towers(width, outputs, separable):
        def stage(channels):
            if separable:
                return nn.Sequential(conv(channels, channels, 3, groups=channels), conv(channels, width))
            return conv(channels, width, 3)

        return nn.ModuleList(nn.Sequential(stage(16), stage(width), nn.Conv2d(width, outputs, 1)) for _ in STRIDES)

    head = pickled("Detect", "ultralytics.nn.modules.head", nc=2, reg_max=bins, dfl=nn.Identity())
    if bins > 1:
        head.dfl = pickled("DFL", conv=nn.Conv2d(bins, 1, 1, bias=False))
        head.dfl.conv.weight.data = torch.arange(float(bins)).view(1, bins, 1, 1)
    for prefix in ("", "one2one_") if two_heads else ("",):
        setattr(head, f"{prefix}cv2", towers(max(16, 4 * bins), 4 * bins, separable=False))
        setattr(head, f"{prefix}cv3", towers(class_width, 2, separable))
    return head


def build(bins=16, separable=True, two_heads=False, class_width=16, sppf_act=nn.SiLU, **sppf_options):
    """Return a model with random weights, in float16 as Ultralytics stores it. The options show in no key of `YAML`."""
    torch.manual_seed(0)
    c3k_chain = nn.Sequential(bottleneck(4, 4), bottleneck(4, 4))
    c3k = pickled("C3k", cv1=conv(8, 4), cv2=conv(8, 4), cv3=conv(8, 8), m=c3k_chain)
    pool = nn.MaxPool2d(3, 1, 1)
    layers = nn.Sequential(
        conv(3, 16, 9, 8),
        split_block("C2f", 16, 8, nn.ModuleList([bottleneck(8, 8), bottleneck(8, 8)])),
        split_block("C3k2", 16, 4, nn.ModuleList([bottleneck(4, 2)])),
        conv(16, 16, 3, 2),
        split_block("C3k2", 16, 8, nn.ModuleList([c3k])),
        pickled("SPPF", cv1=conv(16, 8, act=sppf_act), cv2=conv(32, 16), m=pool, **sppf_options),
        pickled("C2PSA", cv1=conv(16, 256), cv2=conv(256, 256), m=nn.Sequential(psa_block(128, heads=2))),
        split_block("C3k2", 256, 8, nn.ModuleList([nn.Sequential(bottleneck(8, 4), psa_block(8, heads=1))])),
        detect(bins, separable, two_heads, class_width),
    )
    return pickled("DetectionModel", "ultralytics.nn.tasks", model=layers, yaml=YAML, names=NAMES).half().eval()


def save(path, **content):
    with mock.patch.dict(sys.modules, MODULES):
        torch.save(content, path)
    return path


def attend(block, x):
    outputs = []
    values = []
    for head in run(block.qkv, x)[0].flatten(1).T.chunk(block.num_heads, dim=1):  # a row per position
        query, key, value = head.split((block.key_dim, block.key_dim, 2 * block.key_dim), dim=1)
        outputs.append(functional.scaled_dot_product_attention(query, key, value))
        values.append(value)
    output_map, value_map = (torch.cat(heads, 1).T.reshape(x.shape) for heads in (outputs, values))
    return run(block.proj, output_map + run(block.pe, value_map))


def run_split(block, x):
    parts = list(run(block.cv1, x).chunk(2, 1))
    if type(block).__name__ == "C2PSA":
        return run(block.cv2, torch.cat((parts[0], run(block.m, parts[1])), 1))
    for member in block.m:
        parts.append(run(member, parts[-1]))
    return run(block.cv2, torch.cat(parts, 1))


def run(block, x):
    match type(block).__name__:
        case "Conv":
            return block.act(block.bn(block.conv(x)))
        case "Sequential":
            return run(block[1:], run(block[0], x)) if len(block) else x
        case "Bottleneck":
            return x + run(block.cv2, run(block.cv1, x))
        case "C3k":
            return run(block.cv3, torch.cat((run(block.m, run(block.cv1, x)), run(block.cv2, x)), 1))
        case "C2f" | "C3k2" | "C2PSA":
            return run_split(block, x)
        case "PSABlock":
            x = x + attend(block.attn, x)
            return x + run(block.ffn, x)
        case "SPPF":
            pyramid = [functional.max_pool2d(run(block.cv1, x), window, 1, window // 2) for window in (1, 3, 5, 7)]
            return run(block.cv2, torch.cat(pyramid, 1)) + (x if getattr(block, "add", False) else 0)
    return block(x)


@torch.no_grad()
def predict(model, image, prefix=""):
    """Return a (1, 3, height, width) image's rows of x1, y1, x2, y2 and scores, by level, row and column."""
    layers = model.float().model
    fine = run(layers[:3], image)
    head = layers[-1]
    rows = []
    for level, features in enumerate((fine, run(layers[3:-1], fine))):
        distances = run(getattr(head, f"{prefix}cv2")[level], features)[0]
        if head.reg_max > 1:
            distances = head.dfl.conv(distances.unflatten(0, (4, -1)).softmax(1))[:, 0]
        scores = run(getattr(head, f"{prefix}cv3")[level], features)[0].sigmoid()
        for row in range(features.shape[2]):
            for column in range(features.shape[3]):
                left, top, right, bottom = distances[:, row, column].tolist()
                corners = (column + 0.5 - left, row + 0.5 - top, column + 0.5 + right, row + 0.5 + bottom)
                rows.append([*(STRIDES[level] * corner for corner in corners), *scores[:, row, column].tolist()])
    return rows
