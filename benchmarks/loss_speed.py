"""Times our losses against YOLOv5's on the same logits and targets. `run.py` starts this with YOLOv5 importable."""

from functools import partial
from pathlib import Path

import torch
from harness import PEERS, print_header, print_row, spread
from loss_timing import BATCH, CLASSES, REPEATS, SIZE, label_table, milliseconds, random_targets
from torch import Tensor
from yolov5.models.yolo import DetectionModel
from yolov5.utils.loss import ComputeLoss

from ioulab.config.hyp import build_hyp
from ioulab.models.network import Network
from ioulab.models.spec import read_model_spec
from ioulab.system.process import tune_process
from ioulab.utils.iou import BOX_LOSSES
from ioulab.utils.loss import build_loss


def compare(objects: int, peer: ComputeLoss, network: Network) -> None:
    """Print the row for that many objects an image: the speeds, and how far the two CIoU losses are apart."""
    targets = random_targets(BATCH, objects)
    table = label_table(targets, (SIZE, SIZE))
    levels = [torch.randn(BATCH, 3, SIZE // stride, SIZE // stride, 5 + CLASSES) for stride in (8, 16, 32)]
    flat = torch.cat([level.permute(0, 2, 3, 1, 4).flatten(1, 3) for level in levels], dim=1).requires_grad_()
    levels = [level.requires_grad_() for level in levels]

    def theirs() -> Tensor:
        return torch.as_tensor(peer(levels, table)[0])

    criteria = {name: build_loss(build_hyp({"recipe": "yolov5", "box_loss": name}).loss, SIZE) for name in BOX_LOSSES}

    def mine(box_loss: str) -> Tensor:
        return criteria[box_loss](network.head.read(flat, (SIZE, SIZE)), targets).total

    peer.sort_obj_iou = True  # the largest objectness target of a shared slot, as ours; off, it is faster
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # or its threads race to write that target
    gap = abs(theirs().item() - mine("ciou").item())
    torch.set_num_threads(threads)
    peer.sort_obj_iou = False

    def my_milliseconds(box_loss: str) -> float:
        return milliseconds(partial(mine, box_loss), [flat])

    slowest = max(BOX_LOSSES, key=lambda box_loss: min(my_milliseconds(box_loss) for _ in range(REPEATS)))
    milliseconds(theirs, levels)  # a warm-up, as ours has just had one
    peer_times = []
    ciou_ratios = []
    slowest_ratios = []
    for _ in range(REPEATS):
        peer_time = milliseconds(theirs, levels)
        peer_times.append(peer_time)
        ciou_ratios.append(peer_time / my_milliseconds("ciou"))
        slowest_ratios.append(peer_time / my_milliseconds(slowest))
    slowest_cell = f"{spread(slowest_ratios)}, {slowest}"
    print_row(objects, f"{min(peer_times):.0f}", spread(ciou_ratios), slowest_cell, f"{gap:.0e}")


def main() -> None:
    """Print the table."""
    tune_process()  # for both, or page faults would be most of what is timed
    torch.manual_seed(0)
    hyp = build_hyp({"recipe": "yolov5"})
    model = DetectionModel(str(PEERS / "yolov5/models/yolov5n.yaml"))
    model.hyp = hyp.to_dict()
    network = Network(read_model_spec(Path("yolov5n.yaml")), CLASSES, hyp.loss.family.head)
    print_header("Objects an image", "YOLOv5, ms", "CIoU, times faster", "Our slowest box loss", "Gap in value")
    for objects in (20, 100, 500):
        compare(objects, ComputeLoss(model), network)


if __name__ == "__main__":
    main()
