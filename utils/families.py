"""The loss families. A hyp file's `loss` names one, and nothing else in IoULab tests for that name.

Nothing here imports torch, so that a hyp file is checked at once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class LossFamily:
    """A head, a criterion and their settings, which are chosen together."""

    head: str  # its name in `models.heads.registry`
    criterion: str  # a subclass of `DetectionLoss`, as "package.module:Class"
    terms: tuple[str, ...]  # the names of the criterion's terms, in its order. Each has a gain of that name
    keys: tuple[str, ...]  # the hyp keys that it reads, of those that some family does not
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where they are not those of `LossSettings`
    baseline: str | None = None  # a family that differs in the box term alone, and so shares its gains
    has_class_term_for_one_class: bool = True

    @property
    def has_box_loss(self) -> bool:
        """Tell whether the hyp key `box_loss` chooses the box term."""
        return "box_loss" in self.keys

    @property
    def box_loss_keys(self) -> tuple[str, ...]:
        """Return the hyp keys that name a box loss: for the box term, and for the assignment."""
        return tuple(key for key in ("box_loss", "assign_overlap") if key in self.keys)

    @property
    def has_anchors(self) -> bool:
        """Tell whether the family assigns objects by anchors."""
        return "anchor_t" in self.keys


_ANCHOR_TERMS = ("box", "obj", "cls")
_ANCHOR_KEYS = ("obj", "obj_pw", "obj_target", "anchor_t", "label_smoothing")
_SUMMED_KEYS = (*_ANCHOR_KEYS, "lambda_noobj", "ignore_iou")
_SUMMED_DEFAULTS = {"box": 1.0, "obj": 1.0, "cls": 1.0, "obj_target": "one"}

FAMILIES = {
    "v3": LossFamily(
        head="v3",
        criterion="ioulab.utils.loss:V3Loss",
        terms=_ANCHOR_TERMS,
        keys=(*_SUMMED_KEYS, "xy_loss"),
        defaults=_SUMMED_DEFAULTS,
    ),
    "v4": LossFamily(
        head="v3",
        criterion="ioulab.utils.loss:V4Loss",
        terms=_ANCHOR_TERMS,
        keys=(*_SUMMED_KEYS, "box_loss"),
        defaults=_SUMMED_DEFAULTS,
        baseline="v3",
    ),
    "v5": LossFamily(
        head="v5",
        criterion="ioulab.utils.loss:V5Loss",
        terms=_ANCHOR_TERMS,
        keys=(*_ANCHOR_KEYS, "box_loss"),
        has_class_term_for_one_class=False,
    ),
    "v8": LossFamily(
        head="v8",
        criterion="ioulab.utils.loss:V8Loss",
        terms=("box", "cls", "dfl"),
        keys=("box_loss", "dfl", "assign_overlap", "assign_topk", "assign_floor"),
        defaults={"box": 7.5},
    ),
}
FAMILY_KEYS = tuple(dict.fromkeys(key for family in FAMILIES.values() for key in family.keys))
BOX_LOSS_FAMILIES = tuple(name for name, family in FAMILIES.items() if family.has_box_loss)


def default_family(has_anchors: bool) -> str:
    """Return the family of a hyp that names none, for a model with anchors or without."""
    return "v5" if has_anchors else "v8"


def differ_in_box_term_alone(first: str, second: str) -> bool:
    """Tell whether two families share their assignment, their head and their gains."""
    return (FAMILIES[first].baseline or first) == (FAMILIES[second].baseline or second)
