"""The hyp keys that say what `loss.py` computes. Defaults are those of `loss: v5`."""

from dataclasses import dataclass
from typing import Any, Literal

from ioulab.errors import SettingError
from ioulab.schema import entries, setting
from ioulab.utils.box_loss import constants_of, parse_box_loss
from ioulab.utils.iou import Constants

Family = Literal["v3", "v4", "v5"]

_SUMMED = {"box": 1.0, "obj": 1.0, "cls": 1.0, "obj_target": "one"}
FAMILY_DEFAULTS: dict[Family, dict[str, Any]] = {"v3": _SUMMED, "v4": _SUMMED, "v5": {}}
FAMILIES_READING = {
    "box_loss": ("v4", "v5"),
    "xy_loss": ("v3",),
    "lambda_noobj": ("v3", "v4"),
    "ignore_iou": ("v3", "v4"),
}


@dataclass(frozen=True)
class LossSettings(Constants):
    loss: Family = setting("v5", "picks assignment, decode and reduction together")
    box_loss: str = setting("ciou", "the box term under v4 and v5: a name, or names with weights", parse=parse_box_loss)
    xy_loss: Literal["bce", "mse"] = setting("bce", "v3's centre term; mse is the paper's form")
    obj_target: Literal["iou", "score", "one"] = setting("iou", "a positive's objectness target")
    box: float = setting(0.05, "gain of the box term", least=0)
    obj: float = setting(1.0, "gain of the objectness term", least=0)
    cls: float = setting(0.5, "gain of the class term", least=0)
    obj_pw: float = setting(1.0, "weight of positives in the objectness BCE", least=0)
    cls_pw: float = setting(1.0, "weight of positives in the class BCE", least=0)
    fl_gamma: float = setting(0.0, "focal-loss power for objectness and class; 0 is plain BCE", least=0)
    label_smoothing: float = setting(0.0, "e makes the class targets 1 - e/2 and e/2", least=0, below=1)
    anchor_t: float = setting(4.0, "largest side ratio at which an anchor fits a box", above=1)
    lambda_noobj: float = setting(1.0, "weight of background slots under v3 and v4", least=0)
    ignore_iou: float = setting(0.5, "IoU from which v3 and v4 spare a background slot", above=0, most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss == "v3" and self.obj_target == "score":
            raise SettingError("obj_target", "'score' needs a box loss, and loss v3 has none. Use one or iou.")

    def unread_keys(self) -> dict[str, str]:
        """The keys that this loss never reads, each with the reason."""
        unread = {
            key: f"applies under loss {' or '.join(families)}, and this is loss {self.loss}"
            for key, families in FAMILIES_READING.items()
            if self.loss not in families
        }
        read = set() if self.loss == "v3" else constants_of(self.box_loss)
        constants = [entry.key for entry in entries(Constants) if entry.key not in read]
        return unread | dict.fromkeys(constants, f"is not part of the {self.label} loss")

    @property
    def label(self) -> str:
        """A short name for tables, such as 'v5 eiou'."""
        return f"v3 {self.xy_loss}+mse" if self.loss == "v3" else f"{self.loss} {self.box_loss}"

    @property
    def description(self) -> str:
        box = f"xy_loss {self.xy_loss}, MSE on wh" if self.loss == "v3" else f"box_loss {self.box_loss}"
        return f"{self.loss}, {box}, obj_target {self.obj_target}"
