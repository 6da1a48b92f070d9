"""Runs Ultralytics' loss and ours on the same logits and labels. Ultralytics must be importable."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from loss_timing import CLASSES, label_table
from torch import Tensor
from ultralytics import YOLO

from ioulab.config.hyp import build_hyp
from ioulab.models.network import Network
from ioulab.models.spec import read_model_spec
from ioulab.utils.assign import Targets
from ioulab.utils.boxes import Size
from ioulab.utils.loss import Loss, build_loss

EPOCHS = 10


class LossPair:
    """Holds both programs' criteria for one model yaml, as they are in one epoch of ten."""

    def __init__(self, cfg: str, epoch: int = 0) -> None:
        model = YOLO(cfg).model
        model.args = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5, epochs=EPOCHS)
        self.peer = model.init_criterion()
        for _ in range(epoch):
            self.peer.update()
        self.head = Network(read_model_spec(Path(cfg)), CLASSES, "v8").head
        self.criterion = build_loss(build_hyp({"loss": "v8"}).loss, 640)
        self.criterion.begin_epoch(epoch, EPOCHS)

    def random_logits(self, batch_size: int, size: Size) -> Tensor:
        """Return logits in our layout. Their scores are low, and with no bins some distances are negative."""
        blank = self.head.blank(batch_size, size).raw
        branches = [blank + 1.5 * torch.randn_like(blank) for _ in range(1 + self.head.has_one_to_one)]
        for branch in branches:
            branch[..., -CLASSES:] -= 6
        return torch.cat(branches, dim=2)

    def peer_layout(self, raw: Tensor, size: Size) -> dict[str, Any]:
        """Return the logits as the peer's network gives them in training."""
        width, height = size
        maps = [torch.empty(len(raw), 1, height // stride, width // stride) for stride in self.head.spec.strides]
        branches = [
            {"boxes": part[:, :-CLASSES].contiguous(), "scores": part[:, -CLASSES:].contiguous(), "feats": maps}
            for part in raw.mT.chunk(1 + self.head.has_one_to_one, dim=1)
        ]
        return dict(zip(("one2many", "one2one"), branches, strict=True)) if self.head.has_one_to_one else branches[0]

    def theirs(self, predictions: dict[str, Any], labels: dict[str, Tensor]) -> Tensor:
        """Return the peer's loss, whose sum is what it back-propagates."""
        return torch.as_tensor(self.peer(predictions, labels)[0])

    def ours(self, raw: Tensor, targets: Targets, size: Size) -> Loss:
        """Return our loss."""
        return self.criterion(self.head.read(raw, size), targets)


def peer_labels(targets: Targets, size: Size) -> dict[str, Tensor]:
    """Return the labels as the peer's loader gives them."""
    table = label_table(targets, size)
    return {"batch_idx": table[:, 0], "cls": table[:, 1:2], "bboxes": table[:, 2:]}
