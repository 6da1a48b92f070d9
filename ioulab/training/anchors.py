"""Checking a model's anchors against the training boxes."""

import logging

import numpy as np

from ioulab.datasets.store import ImageStore
from ioulab.models.head import by_stride
from ioulab.models.network import Network
from ioulab.training.plan import LEAST_SIDE
from ioulab.utils.anchors import ENOUGH_RECALL, HARD_TO_SEE, best_possible_recall, fit_anchors

log = logging.getLogger(__name__)


def advise_on_small_boxes(images: ImageStore) -> None:
    shorter = images.box_sizes().min(axis=1)
    zoom = np.median([size[0] / record.size[0] for size, record in zip(images.sizes, images.records, strict=True)])
    if np.median(shorter) < HARD_TO_SEE and zoom < 1:
        side = images.framing.frame[0]
        log.warning(
            "Most boxes shrink to under %d pixels at this size. Try --tile %d, which keeps full resolution.",
            HARD_TO_SEE,
            side,
        )
    elif lost := int((shorter <= LEAST_SIDE).sum()):
        log.warning(
            "%d of %d boxes are %d pixels or less on a side: too small to learn. Raise --imgsz.",
            lost,
            len(shorter),
            LEAST_SIDE,
        )


def check_anchors(network: Network, images: ImageStore, anchor_t: float) -> None:
    """Refit them if the yaml gave only a count, or if they fit badly and new ones fit better."""
    stand_ins = isinstance(network.spec.anchors, int)
    layout, box_sizes = network.head.layout, images.box_sizes()
    usable = box_sizes[box_sizes.min(axis=1) > LEAST_SIDE]
    box_sizes, anchors = usable if len(usable) else box_sizes, np.array(layout.anchors)
    recall = best_possible_recall(box_sizes, anchors.reshape(-1, 2), anchor_t)
    if stand_ins or recall < ENOUGH_RECALL:
        fitted = fit_anchors(box_sizes, anchors.size // 2, anchor_t)
        new_recall = best_possible_recall(box_sizes, fitted, anchor_t)
        if stand_ins or new_recall > recall:
            network.head.set_anchors(by_stride(fitted.reshape(anchors.shape), layout.strides))
            shown = " ".join(f"{width:.0f}x{height:.0f}" for width, height in fitted)
            before = "" if stand_ins else f", up from {recall:.3f}"
            log.info("Anchors: refitted to the data (best possible recall %.3f%s): %s", new_recall, before, shown)
            return
    log.info("Anchors: kept (best possible recall %.3f)", recall)
