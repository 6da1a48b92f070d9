"""From a head's logits to boxes. It imports no torch, so that exported models run without it."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, TypeVar

import numpy as np

Decode = Literal["v3", "v5"]
Anchors = tuple[tuple[tuple[float, float], ...], ...]  # per level, (width, height) in pixels
Array = TypeVar("Array")
LOG_SIZE_CAP = 10  # raw values reach 25, whose boxes' areas overflow
NUMPY = SimpleNamespace(
    sigmoid=lambda logits: np.exp(-np.logaddexp(0, -logits)),
    exp=np.exp,
    clip=np.clip,
    square=np.square,
    concat=np.concat,
    ones_like=np.ones_like,
)


@dataclass(frozen=True)
class Layout:
    """All that gives a head's raw outputs their meaning."""

    strides: tuple[int, ...]
    anchors: Anchors
    decode: Decode


def decode(
    name: Decode, xy: Array, wh: Array, cell: Array, stride: Array | int, anchor: Array, maths: Any
) -> tuple[Array, Array]:
    """Pixel centres and sizes. `cell` is the column and row, `anchor` is in pixels, and `maths` is torch or NUMPY."""
    if name == "v3":
        return (maths.sigmoid(xy) + cell) * stride, anchor * maths.exp(maths.clip(wh, None, LOG_SIZE_CAP))
    return (2 * maths.sigmoid(xy) - 0.5 + cell) * stride, anchor * maths.square(2 * maths.sigmoid(wh))


def probabilities(logits: Any, classes: int, maths: Any) -> Any:
    """Of objectness and the classes, from (..., 1 + classes) logits. A lone class is never trained, and is certain."""
    scores = maths.sigmoid(logits)
    return scores if classes > 1 else maths.concat((scores[..., :1], maths.ones_like(scores[..., :1])), -1)
