"""LayerCAM (Jiang et al., 2021) for a detector: where in a network's input its detections' scores come from.

A layer's map is its output times the positive part of the target's gradient, summed over the channels. The maps of all
layers are added up, because the head's own inputs would show only the cell that predicts each box.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np
import torch
from torch import Tensor

from ioulab.imaging.images import Pixels
from ioulab.imaging.letterbox import Letterbox
from ioulab.inference.backends.torch_backend import TorchBackend
from ioulab.inference.backends.torch_threads import device_lock
from ioulab.inference.predictor import Predictor
from ioulab.system.devices import network_input
from ioulab.utils.boxes import Detections, Floats, pairwise_iou

SAME_OBJECT_IOU = 0.5  # a candidate that overlaps a detection this much predicts the same object
SCORE_MARGIN = 0.9  # of the confidence threshold, which a detection in 16 bits may have passed only by rounding
SCORE_EPSILON = 1e-7  # keeps the log-odds of a score of 0 or 1 finite


class LayerCam:
    """Runs its own float32 copy of a predictor's network, with gradients. So it changes no detection."""

    def __init__(self, predictor: Predictor) -> None:
        backend = predictor.backend
        assert isinstance(backend, TorchBackend)
        self.confidence = SCORE_MARGIN * predictor.nms_config.confidence
        self.device = backend.device
        with device_lock(self.device), torch.inference_mode(False):
            self.network = backend.source.fused(backend.is_nms_free).to(self.device)
        self._lock = threading.Lock()  # the hooks would also catch another thread's feature maps

    def heat(self, pixels: Pixels, letterbox: Letterbox, found: Detections) -> Floats:
        """Return the (height, width) heat of one network input, for detections in the original image's pixels."""
        with self._lock, device_lock(self.device), torch.inference_mode(False), torch.enable_grad():
            images = network_input(torch.tensor(pixels[None]), self.device, torch.float32).requires_grad_()
            with self._layer_outputs() as outputs:
                raw = self.network(images)
            gradients = torch.autograd.grad(self._target(raw, letterbox, found), outputs, materialize_grads=True)
            heat = np.zeros(pixels.shape[:2], np.float32)
            for output, gradient in zip(outputs, gradients, strict=True):
                layer_heat = (output.detach() * gradient.relu()).sum(1).relu()
                heat += cv2.resize(layer_heat[0].cpu().numpy(), letterbox.padded)
        return heat

    @contextmanager
    def _layer_outputs(self) -> Iterator[list[Tensor]]:
        """Collect the feature maps that the layers give within a `with` block."""
        outputs = []

        def collect(_layer: object, _inputs: object, output: object) -> None:
            if isinstance(output, Tensor) and output.ndim == 4 and output.requires_grad:
                outputs.append(output)

        with ExitStack() as hooks:
            for layer in self.network.layers:
                hooks.enter_context(layer.register_forward_hook(collect))
            yield outputs

    def _target(self, raw: Tensor, letterbox: Letterbox, found: Detections) -> Tensor:
        """Return the mean log-odds of each detection's candidates, summed with the detections' scores as weights.

        The gradient of a score itself would vanish for the most confident detections.
        """
        _, boxes, scores = self.network.head.candidates(raw, letterbox.padded, self.confidence)
        candidate_boxes = letterbox.to_source(boxes.detach().cpu().numpy())
        is_confident = scores.detach().cpu().numpy() > self.confidence
        weights = np.zeros(scores.shape, np.float32)
        for box, score, class_id in zip(found.boxes, found.scores, found.classes, strict=True):
            is_same_object = pairwise_iou(box[None], candidate_boxes)[0] >= SAME_OBJECT_IOU
            is_candidate = is_same_object & is_confident[:, class_id]
            weights[is_candidate, class_id] += score / max(is_candidate.sum(), 1)
        return (torch.from_numpy(weights).to(self.device) * scores.logit(SCORE_EPSILON)).sum()
