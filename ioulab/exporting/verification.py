"""Checking that a written file gives the checkpoint's boxes."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from ioulab.checkpoints.metadata import ExportMeta
from ioulab.errors import IoULabError, first_line
from ioulab.imaging.images import Pixels, resize, size_of
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.backends.base import ExportBackend
from ioulab.inference.backends.torch_backend import TorchBackend
from ioulab.models.heads.export_layout import ExportLayout
from ioulab.utils.boxes import Floats

log = logging.getLogger(__name__)
EVERY_SLOT = -1.0  # a confidence that all pass
# The largest gap in any slot: of a probability, or of a coordinate as a share of its box's size.
TOLERANCES = {"float32": 0.002, "float16": 0.2, "int8": 0.002}
AP_TOLERANCES = {"float32": 0.002, "float16": 0.01, "int8": 0.03}
NOTABLE_AP_LOSS = 0.01  # a larger loss gets a warning
AP_SHARE_LOST = 0.15  # a weak model may lose only this share of its mAP, or else the notable loss
SCORE_SHARE_MOVED = 0.5  # by INT8; this catches a dead model whose mAP was low anyway


class MismatchError(IoULabError):
    """Raised when an export fails its check."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} does not match the checkpoint: {problem}. Nothing was written.")


def probe_batches(meta: ExportMeta, images: Sequence[Pixels], batch_size: int) -> Iterator[Pixels]:
    """Yield batches of the images. A dynamic file also gets shapes and batch sizes that it was not traced with."""
    width, height = meta.frame
    cases = [(meta.frame, batch_size)]
    if not meta.is_fixed:
        wider_and_lower = (width + meta.stride, max(height - meta.stride, meta.stride))
        small = (2 * meta.stride, 3 * meta.stride)
        cases += [(wider_and_lower, 2), (small, 1)]
    for frame, count in cases:
        geometry = InputGeometry(frame, fills_frame=True)
        inputs = np.stack([_letterboxed(image, geometry, meta.stride) for image in images])
        for start in range(0, len(inputs), count):
            yield np.resize(inputs[start:], (count, *inputs.shape[1:]))


def _letterboxed(image: Pixels, geometry: InputGeometry, stride: int) -> Pixels:
    (letterbox,) = geometry.letterboxes(size_of(image), stride)
    return letterbox.apply(resize(image, letterbox.resized))


def check_outputs(
    name: str, backends: Sequence[ExportBackend], checkpoint: TorchBackend, precision: str, batches: Sequence[Pixels]
) -> float | None:
    """Raise unless each way to run one file gives the checkpoint's output in every slot.

    Return the largest gap. INT8 has no useful bound on that, so it gets a coarser check and None.
    """
    layout = backends[0].layout
    gaps = []
    for pixels in batches:
        expected = _checkpoint_output(checkpoint, pixels)
        outputs = [_export_output(name, backend, pixels, expected.shape) for backend in backends]
        if precision == "int8":
            _check_scores_stay(name, layout, outputs[0], expected)
            expected = outputs[0]  # the ways to run the file must still agree with each other
        gaps += [layout.largest_gap(output, expected) for output in outputs]
    gap = float(np.max(gaps))
    if not gap <= TOLERANCES[precision]:  # NaN fails too
        advice = "a block may branch on its input's values or size"
        if precision == "float16":
            advice = "export it without --half"
        raise MismatchError(name, f"its outputs differ by up to {gap:.2g}; {advice}")
    return None if precision == "int8" else gap


def _check_scores_stay(name: str, layout: ExportLayout, output: Floats, expected: Floats) -> None:
    expected_scores = layout.slot_scores(expected)
    total = max(expected_scores.sum(), len(expected))  # as if each image held at least one object
    moved = np.abs(layout.slot_scores(output) - expected_scores).sum() / total
    if moved > SCORE_SHARE_MOVED:
        raise MismatchError(
            name, f"{moved:.0%} of its {layout.SLOT_SCORE} has moved. Calibrate on images like those it will see"
        )


def check_ap(name: str, ap: float, checkpoint_ap: float, precision: str) -> None:
    """Raise if the export's mAP50-95 is too far below the checkpoint's, and warn of a smaller loss."""
    lost = checkpoint_ap - ap
    allowed_for_model = max(NOTABLE_AP_LOSS, AP_SHARE_LOST * checkpoint_ap)
    if lost > min(AP_TOLERANCES[precision], allowed_for_model):
        advice = {"int8": "; export it without --int8", "float16": "; export it without --half"}.get(precision, "")
        raise MismatchError(name, f"its mAP50-95 is {ap:.3f}, against {checkpoint_ap:.3f}{advice}")
    if lost > NOTABLE_AP_LOSS:
        log.warning("%s loses %.3f mAP50-95.", name, lost)


def _checkpoint_output(checkpoint: TorchBackend, pixels: Pixels) -> Floats:
    output = checkpoint.network.head.export_output(checkpoint.forward(pixels), size_of(pixels[0]))
    if not np.isfinite(output).all():
        raise IoULabError(
            "the checkpoint's own outputs are not finite: its training diverged. Export an earlier epoch."
        )
    return output


def _export_output(name: str, backend: ExportBackend, pixels: Pixels, shape: tuple[int, ...]) -> Floats:
    try:
        return np.stack(backend.outputs(backend.forward(pixels), EVERY_SLOT), dtype=np.float32).reshape(shape)
    except Exception as error:  # noqa: BLE001, each runtime has errors of its own
        size = " x ".join(map(str, pixels.shape[:3]))
        raise MismatchError(name, f"it fails on {size} pixels ({first_line(error)[:200]})") from None
