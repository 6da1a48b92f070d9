"""Whether a written file gives the checkpoint's boxes."""

from collections.abc import Iterator, Sequence

import numpy as np

from ioulab.card import ExportCard
from ioulab.errors import IoULabError, first_line
from ioulab.exporting.graph import yolov5_order
from ioulab.framing import Framing
from ioulab.images import Pixels, resize, size_of
from ioulab.inference.backend import Backend, ExportBackend
from ioulab.inference.torch_backend import TorchBackend
from ioulab.utils.boxes import Floats

EVERY_SLOT = -1.0  # a confidence that all pass
SMALLEST_SIDE = 8  # pixels, by which a smaller box's error is divided
# The largest gap in any slot: of a probability, or of a coordinate as a share of its box's size.
TOLERANCES = {"float32": 0.002, "float16": 0.2, "int8": 0.002}
AP_TOLERANCES = {"float32": 0.002, "float16": 0.01, "int8": 0.03}


class MismatchError(IoULabError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} does not match the checkpoint: {problem}. Nothing was written.")


def probes(card: ExportCard, pictures: Sequence[Pixels], batch_size: int) -> Iterator[Pixels]:
    """Batches of the pictures. A dynamic file also gets shapes and a batch size that it was not traced with."""
    width, height = card.frame
    cases = [(card.frame, batch_size)]
    if not card.is_fixed:
        cases += [
            ((width + card.stride, max(height - card.stride, card.stride)), 2),
            ((2 * card.stride, 3 * card.stride), 1),
        ]
    for frame, count in cases:
        framing = Framing(frame, fills_frame=True)
        views = [framing.views(size_of(picture), card.stride)[0] for picture in pictures]
        inputs = np.stack(
            [view.apply(resize(picture, view.resized)) for picture, view in zip(pictures, views, strict=True)]
        )
        for start in range(0, len(inputs), count):
            yield np.resize(inputs[start:], (count, *inputs.shape[1:]))


def largest_gap(name: str, export: ExportBackend, reference: Backend, batches: Sequence[Pixels]) -> float:
    gaps = []
    for pixels in batches:
        size = pixels.shape[2], pixels.shape[1]
        order = yolov5_order(reference.network, size) if isinstance(reference, TorchBackend) else slice(None)
        wanted = np.stack(reference.candidates(reference.forward(pixels), size, EVERY_SLOT))[:, order]
        try:
            given = np.stack(export.candidates(export.forward(pixels), size, EVERY_SLOT))
        except Exception as error:  # noqa: BLE001, each runtime has errors of its own
            raise MismatchError(
                name, f"it fails on {len(pixels)} x {size[1]} x {size[0]} pixels ({first_line(error)[:200]})"
            ) from None
        gaps.append(
            _gap(given, wanted) if given.shape == wanted.shape else np.inf
        )  # a slot that is NaN passes no threshold
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())


def _gap(given: Floats, wanted: Floats) -> float:
    given, wanted = (rows.clip(max=np.finfo(np.float16).max) for rows in (given, wanted))
    gaps = np.abs(given - wanted)
    gaps[..., :4] /= np.tile(wanted[..., 2:4].clip(SMALLEST_SIDE), 2)
    return float(gaps.max())
