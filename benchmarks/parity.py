"""Checks the anchor-free family against Ultralytics. `run.py --only parity` starts this with Ultralytics importable.

Usage: parity.py networks | loss | trained DATA_YAML CHECKPOINT...
It prints a table, and exits with an error if any gap is over its limit.
"""

import contextlib
import io
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import yaml
from harness import ROOT, print_header, print_row
from loss_timing import random_targets
from peer_loss import EPOCHS, LossPair, peer_labels
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn
from ultralytics import YOLO

import ioulab
from ioulab.checkpoints.checkpoint import load_checkpoint
from ioulab.datasets.loading import load_dataset
from ioulab.datasets.records import Record
from ioulab.models.network import Network
from ioulab.models.spec import read_model_spec
from ioulab.utils.assign import Targets
from ioulab.utils.boxes import Floats, to_xywh

OURS_TOO = [f"yolo{family}{scale}.yaml" for family in ("v8", "11", "26") for scale in "nsmlx"] + ["yolov8n-p2.yaml"]
OURS_TOO += ["yolo11n-p2.yaml"]  # the peer has no such file, and reads ours with its layers numbered
THEIRS_ONLY = ["yolov5n.yaml", "yolov5n-p6.yaml", "yolov8n-ghost.yaml", "yolov3-spp.yaml", "yolo26n-p2.yaml"]
TOLERANCE = 1e-4
PIXEL_TOLERANCE = 1
AP_TOLERANCE = 0.002
CONFIDENCE = 0.25
NMS_IOU = 0.7
SQUARE = (640, 640)
LOSS_CASES = {  # the input's size, and the first image's boxes
    "no objects": (SQUARE, []),
    "a side under 16 px": (SQUARE, [[101, 203, 106.5, 260], [301, 301, 303, 311]]),
    "wider than 30 cells": (SQUARE, [[21, 203, 611, 290]]),
    "three that overlap": (SQUARE, [[101, 99, 161, 163], [105, 103, 166, 158], [97, 110, 158, 171]]),
    "not square": ((416, 256), [[11, 21, 203, 99], [301, 131, 409, 251]]),
}
Row = tuple[list[str], bool]  # its cells, and whether it passes


def relative_gap(found: Tensor, expected: Tensor) -> float:
    """Return the largest difference, as a share of the largest expected value."""
    return float((found - expected).detach().abs().max() / expected.detach().abs().max().clamp(min=1e-30))


def _write_numbered(cfg: str, source: Path) -> None:
    """Write one of our yamls to the working folder, with numbers in place of its layers' names."""
    document = yaml.safe_load(source.read_text())
    for layer, row in zip(read_model_spec(source).layers, document["backbone"] + document["head"], strict=True):
        sources = [-1 if source == layer.index - 1 else source for source in layer.sources]
        row[:] = [sources if layer.takes_list else sources[0], *row[1:4]]
    Path(cfg).write_text(yaml.safe_dump(document))


def _random_peer(cfg: str) -> nn.Module:
    """Return the peer's network with random BatchNorm values, whose statistics keep the image's signal alive."""
    model = YOLO(cfg).model.train()
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
        norm.weight.uniform_(0.3, 0.7)
        norm.bias.normal_(0.5, 0.2)
    model(torch.rand(2, 3, 128, 192))
    for norm in norms:
        norm.running_var *= torch.empty_like(norm.running_var).uniform_(0.9, 1.3)
    return model.eval()


@torch.no_grad()
def networks() -> Iterator[Row]:
    """Give our networks the peer's random weights, by way of its checkpoint, and compare the outputs."""
    print_header("Network", "Parameters", "Gap in logits", "In boxes", "In scores")
    images = torch.rand(1, 3, 128, 192)
    _write_numbered("yolo11n-p2.yaml", ROOT / "models/yolo11-p2.yaml")
    for cfg in OURS_TOO + THEIRS_ONLY:
        peer = _random_peer(cfg)
        torch.save({"model": peer}, "random.pt")
        network = load_checkpoint(Path("random.pt")).network
        if cfg in OURS_TOO:  # so that our own yaml is checked, and not only the one in the checkpoint
            tensors = network.state_dict()
            network = Network(read_model_spec(Path(cfg)), network.head.classes, "v8")
            network.load_state_dict(tensors)
        raw = network.eval()(images)
        decoded = torch.from_numpy(network.head.export_output(raw, (192, 128)))
        their_decoded, their_raw = peer(images)
        branches = [their_raw["one2many"], their_raw["one2one"]] if "one2one" in their_raw else [their_raw]
        their_logits = torch.cat([branch[key] for branch in branches for key in ("boxes", "scores")], dim=1)
        gaps = [
            float((raw.mT - their_logits).abs().max()),
            relative_gap(decoded[:, :4], their_decoded[:, :4]),
            relative_gap(decoded[:, 4:], their_decoded[:, 4:]),
        ]
        is_same_size = network.parameter_count() == sum(parameter.numel() for parameter in peer.parameters())
        cells = [cfg, f"{network.parameter_count():,}", *(f"{gap:.0e}" for gap in gaps)]
        yield cells, is_same_size and max(gaps) <= TOLERANCE


def loss() -> Iterator[Row]:
    """Compare the loss and its gradients on random logits. The class gradients show the class targets."""
    print_header("Model, epoch", "Labels", "Gap in the loss", "In box gradients", "In class gradients")
    cases = {"100 random objects an image": (SQUARE, random_targets(2, 100))}
    for name, (size, boxes) in LOSS_CASES.items():
        count = len(boxes)
        cases[name] = size, Targets(np.zeros(count, int), np.arange(count), np.array(boxes, np.float32).reshape(-1, 4))
    for cfg, epoch in (("yolo11n.yaml", 0), ("yolov8n-p2.yaml", 0), ("yolo26n.yaml", 0), ("yolo26n.yaml", EPOCHS - 1)):
        pair = LossPair(cfg, epoch)
        for name, (size, targets) in cases.items():
            raw = pair.random_logits(2, size).requires_grad_()
            theirs = pair.theirs(pair.peer_layout(raw, size), peer_labels(targets, size))
            mine = pair.ours(raw, targets, size)
            gaps = [relative_gap(mine.total, theirs.sum())]
            if not pair.head.has_one_to_one:
                gaps = [max(*gaps, *map(relative_gap, mine.terms * len(raw), theirs))]
            gradients = [torch.autograd.grad(total, raw)[0] for total in (mine.total, theirs.sum())]
            is_box = torch.arange(raw.shape[2]) % (4 * pair.head.bins + pair.head.classes) < 4 * pair.head.bins
            gaps += [relative_gap(*(gradient[..., columns] for gradient in gradients)) for columns in (is_box, ~is_box)]
            yield [f"{cfg}, {epoch}", name, *(f"{gap:.0e}" for gap in gaps)], max(gaps) <= TOLERANCE


def _their_rows(model: Path, records: list[Record], image_size: int, nms_free: bool) -> list[Floats]:
    """Return the peer's x1, y1, x2, y2, score and class of each image."""
    peer = YOLO(model, task="detect")
    settings = {"imgsz": image_size, "conf": 0.001, "iou": NMS_IOU, "verbose": False}
    settings |= {"nms": False} if nms_free else {}
    return [peer.predict(record.path, **settings)[0].boxes.data.numpy() for record in records]


def _our_rows(model: Path, records: list[Record], nms_free: bool) -> list[Floats]:
    detector = ioulab.load(model, conf=0.001, max_det=300, **({"nms": "none"} if nms_free else {"iou": NMS_IOU}))
    results = [detector(record.path) for record in records]
    return [np.column_stack((result.boxes, result.scores, result.classes)) for result in results]


def _pixel_gap(first: list[Floats], second: list[Floats]) -> float:
    """Return how far any confident box of either program is from the other's nearest box of its class."""
    gaps = []
    for rows, others in (*zip(first, second, strict=True), *zip(second, first, strict=True)):
        for row in rows[rows[:, 4] > CONFIDENCE]:
            gaps.append(np.abs(others[others[:, 5] == row[5], :4] - row[:4]).max(axis=1).min(initial=np.inf))
    return float(max(gaps))


def _coco_ap(found: list[Floats], records: list[Record], classes: int) -> float:
    """Return the mAP50-95 by pycocotools."""
    objects = [
        {"image_id": image, "category_id": int(class_id), "bbox": box.tolist(), "area": box[2] * box[3], "iscrowd": 0}
        for image, record in enumerate(records)
        for box, class_id in zip(to_xywh(record.boxes), record.classes, strict=True)
    ]
    detections = [
        {"image_id": image, "category_id": int(row[5]), "bbox": to_xywh(row[:4]).tolist(), "score": float(row[4])}
        for image, rows in enumerate(found)
        for row in rows
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(records))],
        "categories": [{"id": class_id} for class_id in range(classes)],
        "annotations": [entry | {"id": number} for number, entry in enumerate(objects, 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        scoring = COCOeval(truth, truth.loadRes(detections), "bbox")
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
    return float(scoring.stats[0])


def _files_of(checkpoint: Path, nms_free: bool) -> Iterator[tuple[str, Path]]:
    """Yield the checkpoint, and each program's exports of it."""
    yield "its checkpoint", checkpoint
    copy = Path(shutil.copy(checkpoint, "theirs.pt"))
    forms = {"its ONNX": {}, "its dynamic ONNX": {"dynamic": True}}
    if not nms_free:
        forms["its ONNX with NMS inside"] = {"nms": True, "conf": 0.001, "iou": NMS_IOU}
    for title, settings in forms.items():
        settings |= {"nms": False} if nms_free else {}
        yield title, Path(YOLO(copy).export(format="onnx", simplify=False, **settings))
    copy = Path(shutil.copy(checkpoint, "ours.pt"))
    yield "our ONNX", ioulab.export(copy, nms="none" if nms_free else None)[0]


def trained(data: str, *checkpoints: str) -> Iterator[Row]:
    """Run checkpoints that the peer trained, and their exports, in both programs on the val split."""
    print_header("Model", "File", "Largest gap, px", "Its mAP50-95", "Our mAP50-95")
    dataset = load_dataset(Path(data), ("val",), skip_bad=False)
    records = list(dataset.splits["val"])
    for checkpoint in map(Path, checkpoints):
        model = load_checkpoint(checkpoint)
        name = yaml.safe_load((checkpoint.parent.parent / "args.yaml").read_text())["model"]
        for nms_free in (False, True) if model.network.head.has_one_to_one else (False,):
            for title, path in _files_of(checkpoint, nms_free):
                theirs = _their_rows(path, records, model.image_size, nms_free)
                mine = _our_rows(path, records, nms_free)
                gap = _pixel_gap(theirs, mine)
                their_ap, our_ap = (_coco_ap(rows, records, len(dataset.names)) for rows in (theirs, mine))
                cells = [
                    f"{name}, no NMS" if nms_free else name,
                    title,
                    f"{gap:.3f}",
                    f"{their_ap:.4f}",
                    f"{our_ap:.4f}",
                ]
                yield cells, gap <= PIXEL_TOLERANCE and abs(their_ap - our_ap) <= AP_TOLERANCE


def main() -> None:
    """Print the table that the arguments name."""
    torch.manual_seed(0)
    failures = 0
    for cells, passes in {"networks": networks, "loss": loss, "trained": trained}[sys.argv[1]](*sys.argv[2:]):
        print_row(*cells, *([] if passes else ["OVER THE LIMIT"]))
        failures += not passes
    sys.exit(f"{failures} rows are over their limits." if failures else 0)


if __name__ == "__main__":
    main()
