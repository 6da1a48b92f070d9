"""Choosing a new run's anchors: the model's own, or anchors fitted to the training boxes."""

import logging

import numpy as np

from ioulab.datasets.image_cache import ImageCache
from ioulab.errors import IoULabError
from ioulab.models.spec import ModelSpec
from ioulab.training.augment.plan import LEAST_SIDE
from ioulab.training.spec import RunSpec
from ioulab.utils.anchors import ENOUGH_RECALL, best_possible_recall, by_stride, fit_anchors
from ioulab.utils.head_spec import Anchors

log = logging.getLogger(__name__)


def choose_anchors(spec: RunSpec, model: ModelSpec, images: ImageCache) -> Anchors:
    """Fit anchors if the model gives only a count, or if its own fit badly and new ones fit better."""
    has_only_a_count = isinstance(model.anchors, int)
    own = model.anchors_for(spec.head_strides)
    if spec.settings.noautoanchor:
        if has_only_a_count:
            raise IoULabError(
                f"--noautoanchor: a count of anchors has to be fitted. List the anchors in {model.origin}."
            )
        return own

    anchor_t = spec.hyp.loss.anchor_t
    box_sizes = images.box_sizes()
    is_learnable = box_sizes.min(axis=1) > LEAST_SIDE
    if is_learnable.any():
        box_sizes = box_sizes[is_learnable]
    own_sizes = np.reshape(own, (-1, 2))
    recall = best_possible_recall(box_sizes, own_sizes, anchor_t)
    if has_only_a_count or recall < ENOUGH_RECALL:
        fitted = fit_anchors(box_sizes, len(own_sizes), anchor_t)
        fitted_recall = best_possible_recall(box_sizes, fitted, anchor_t)
        if has_only_a_count or fitted_recall > recall:
            shown = " ".join(f"{width:.0f}x{height:.0f}" for width, height in fitted)
            before = "" if has_only_a_count else f", up from {recall:.3f}"
            log.info("Anchors: refitted to the data (best possible recall %.3f%s): %s", fitted_recall, before, shown)
            return by_stride(fitted.reshape(np.shape(own)), spec.head_strides)
    log.info("Anchors: kept (best possible recall %.3f)", recall)
    return own
