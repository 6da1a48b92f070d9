"""The plain values that give a head's outputs their meaning. Checkpoints and exports store them."""

from dataclasses import dataclass

Anchors = tuple[tuple[tuple[float, float], ...], ...]  # per level, (width, height) in pixels


@dataclass(frozen=True)
class HeadSpec:
    """A head's levels, and the name under which `models.heads.registry` lists its kind."""

    strides: tuple[int, ...]
    anchors: Anchors  # empty for a head that has none
    decode: str  # the name of its kind


def as_anchors(levels: "list[list[list[float]]] | Anchors") -> Anchors:
    """Turn nested lists of widths and heights into `Anchors`, which can be hashed."""
    return tuple(tuple((width, height) for width, height in level) for level in levels)
