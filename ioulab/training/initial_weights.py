"""The network that a new run starts from: seeded weights, then the head's biases, then any pretrained weights."""

import itertools
import math

import numpy as np
import torch

from ioulab.datasets.records import counted_objects
from ioulab.models.heads.base import DataPriors, Head
from ioulab.models.heads.registry import head_kind
from ioulab.models.network import Network
from ioulab.models.spec import with_anchors
from ioulab.training.anchors import choose_anchors
from ioulab.training.inputs import RunInputs, TrainingData
from ioulab.training.pretrained import load_pretrained
from ioulab.training.spec import RunSpec
from ioulab.utils.loss import build_loss

SAMPLED_IMAGES = 64
EARLY_IOU = 0.5  # about what a positive's objectness target is at first, where it goes by the box


def initial_network(spec: RunSpec, inputs: RunInputs, data: TrainingData) -> Network:
    """Build and initialise the run's network. The caller's random numbers are left alone."""
    recipe = spec.hyp.recipe
    model = with_anchors(spec.model, max(recipe.anchors, 1)) if recipe.anchors else spec.model
    head = spec.hyp.loss.family.head
    anchors = choose_anchors(spec, model, data.train_images) if head_kind(head).has_anchors else ()
    with torch.random.fork_rng(devices=[]):
        network = Network(model, len(data.dataset.names), head, anchors, spec.settings.seed)
        if recipe.head_priors == "data":
            network.head.init_biases(_data_priors(network.head, spec, data))
        load_pretrained(network, data.dataset.names, inputs.pretrained)
    return network


def _data_priors(head: Head, spec: RunSpec, data: TrainingData) -> DataPriors:
    """Count the classes, and assign the objects of the first few batches as the run's loss will."""
    criterion = build_loss(spec.hyp.loss, spec.settings.imgsz)
    batch_size = spec.settings.batch_size
    batches = []
    for targets, size in itertools.islice(data.loader.targets_of_epoch(0), math.ceil(SAMPLED_IMAGES / batch_size)):
        output = head.blank(batch_size, size)
        matches = criterion.assign(output, targets)
        batches.append((output, matches.slots if matches.weights is None else matches.slots[matches.weights > 0]))
    _, _, classes = counted_objects(data.train_images.records)
    positive_target = 1 if spec.hyp.loss.obj_target == "one" else EARLY_IOU
    return DataPriors(np.bincount(classes, minlength=head.classes), batches, positive_target)
