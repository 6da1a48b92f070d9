"""A run's settings with every automatic one resolved. With the hyp, they identify the run."""

from __future__ import annotations

from dataclasses import dataclass

from ioulab.datasets.store import Cache
from ioulab.framing import Framing

MULTI_SCALE = (0.5, 1.5)


@dataclass(frozen=True)
class RunSettings:
    """Most have the meaning of the option of their name."""

    data: str
    cfg: str
    weights: str
    epochs: int
    imgsz: int
    tile: int  # 0 for none
    batch_size: int
    seed: int
    frozen_rows: list[int]
    new_rows: list[int]  # in fine-tuning, those that got no trained weights
    patience: int
    single_cls: bool
    skip_bad: bool
    rect: bool
    multi_scale: bool
    noautoanchor: bool
    noval: bool
    nosave: bool
    noplots: bool
    save_period: int
    device: str
    precision: str
    compile: bool
    threads: int
    workers: int
    cache: Cache
    val_period: int = 1
    ranks: int = 1  # the processes that share each batch
    sync_bn: bool = False
    pretrained_lr: float = 0.0  # AdamW's peak for pretrained weights that Muon does not take; 0 leaves it adamw_lr0
    name: str = ""  # as --name gave it; the run's folder may have a number after it

    def validates(self, epoch: int) -> bool:
        return epoch == self.epochs - 1 or (not self.noval and (epoch + 1) % self.val_period == 0)

    @property
    def largest_side(self) -> float:
        return largest_side(self.imgsz, self.multi_scale)

    @property
    def framing(self) -> Framing:
        return Framing.square(self.imgsz, self.tile)


def largest_side(image_size: int, multi_scale: bool) -> float:
    return image_size * (MULTI_SCALE[1] if multi_scale else 1)
