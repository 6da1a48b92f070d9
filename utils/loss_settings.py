"""The hyp keys that say what `loss.py` computes. Defaults are those of `loss: v5`."""

from dataclasses import dataclass
from typing import Literal

from ioulab.errors import SettingError
from ioulab.schema import setting
from ioulab.utils.box_loss_names import constant_keys, constants_of, parse_box_loss
from ioulab.utils.families import FAMILIES, FAMILY_KEYS, LossFamily, default_family
from ioulab.utils.iou import Constants


@dataclass(frozen=True)
class LossSettings(Constants):
    """The loss family, its box loss, its gains and its other hyp keys."""

    loss: str = setting(
        default_family(has_anchors=True),
        "the family: it picks the head, the assignment and the reduction; v8 by default for an anchor-free model",
        choices=FAMILIES.keys(),
    )
    box_loss: str = setting(
        "ciou", "the box term, except under v3: a name, or names with weights", parse=parse_box_loss
    )
    xy_loss: Literal["bce", "mse"] = setting("bce", "v3's centre term; mse is the paper's form")
    obj_target: Literal["iou", "score", "one"] = setting("iou", "a positive's objectness target")
    box: float = setting(0.05, "gain of the box term", least=0)
    obj: float = setting(1.0, "gain of the objectness term", least=0)
    cls: float = setting(0.5, "gain of the class term", least=0)
    dfl: float = setting(1.5, "gain of v8's distance term, which is DFL, or L1 with reg_max 1", least=0)
    obj_pw: float = setting(1.0, "weight of positives in the objectness BCE", least=0)
    cls_pw: float = setting(1.0, "weight of positives in the class BCE", least=0)
    fl_gamma: float = setting(0.0, "focal-loss power for objectness and class; 0 is plain BCE", least=0)
    label_smoothing: float = setting(0.0, "e makes the class targets 1 - e/2 and e/2", least=0, below=1)
    anchor_t: float = setting(4.0, "largest side ratio at which an anchor fits a box", above=1)
    lambda_noobj: float = setting(1.0, "weight of background slots under v3 and v4", least=0)
    ignore_iou: float = setting(0.5, "IoU from which v3 and v4 spare a background slot", above=0, most=1)
    assign_overlap: str = setting(
        "ciou", "v8's assignment ranks points by 1 minus this box loss, whatever box_loss is", parse=parse_box_loss
    )
    assign_topk: int = setting(10, "the number of points that each object chooses under v8", least=1, most=1000)
    assign_floor: float | None = setting(
        None, "v8 assigns an object as if each side had at least this many pixels; default: the second stride", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.obj_target == "score" and not self.family.has_box_loss:
            raise SettingError(
                "obj_target", f"'score' needs a box loss, and loss {self.loss} has none. Use one or iou."
            )
        if self.cls_pw == 0 and "obj" not in self.family.terms:
            raise SettingError(
                "cls_pw", "0 would leave every score at 0. It weights the positives here, so Ultralytics' 0 is 1."
            )

    def __eq__(self, other: object) -> bool:
        """Compare the plugins' values too, which are no fields."""
        return isinstance(other, LossSettings) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(frozenset(self.to_dict().items()))

    @property
    def family(self) -> LossFamily:
        """Return the entry of `FAMILIES` that `loss` names."""
        return FAMILIES[self.loss]

    @property
    def box_losses_in_use(self) -> list[str]:
        """Return the box losses or mixes that the family computes, for its box term and for its assignment."""
        return [getattr(self, key) for key in self.family.box_loss_keys]

    def unread_keys(self) -> dict[str, str]:
        """Return the keys that this loss never reads, each with the reason."""
        unread = {}
        for key in FAMILY_KEYS:
            if key not in self.family.keys:
                readers = " or ".join(name for name, family in FAMILIES.items() if key in family.keys)
                unread[key] = f"applies under loss {readers}, and this is loss {self.loss}"
        read_constants = {constant for name in self.box_losses_in_use for constant in constants_of(name)}
        for key in constant_keys():
            if key not in read_constants:
                unread[key] = f"is not part of the {self.label} loss"
        return unread

    @property
    def label(self) -> str:
        """Return a short name for tables, such as 'v5 eiou'."""
        if self.family.has_box_loss:
            return f"{self.loss} {self.box_loss}"
        if "xy_loss" in self.family.keys:
            return f"{self.loss} {self.xy_loss}+mse"
        return self.loss

    @property
    def description(self) -> str:
        """Return the family with the keys that choose its box term and its objectness target."""
        parts = [self.loss]
        if self.family.has_box_loss:
            parts.append(f"box_loss {self.box_loss}")
        if "xy_loss" in self.family.keys:
            parts.append(f"xy_loss {self.xy_loss}, MSE on wh")
        if "obj_target" in self.family.keys:
            parts.append(f"obj_target {self.obj_target}")
        return ", ".join(parts)
