"""Whether a written file gives the checkpoint's boxes."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from ioulab.checkpoints.metadata import ExportMeta
from ioulab.errors import IoULabError, first_line
from ioulab.imaging.images import Pixels, resize, size_of
from ioulab.imaging.letterbox import InputGeometry
from ioulab.inference.backends.base import ExportBackend
from ioulab.inference.backends.torch_backend import TorchBackend
from ioulab.utils.boxes import Floats

log = logging.getLogger(__name__)
EVERY_SLOT = -1.0  # a confidence that all pass
SMALLEST_SIDE = 8  # pixels, by which a smaller box's error is divided
# The largest gap in any slot: of a probability, or of a coordinate as a share of its box's size.
TOLERANCES = {"float32": 0.002, "float16": 0.2, "int8": 0.002}
AP_TOLERANCES = {"float32": 0.002, "float16": 0.01, "int8": 0.03}
NOTABLE_AP_LOSS, AP_SHARE_LOST = 0.01, 0.15  # of a weak model, a notable loss is too much once it is that share
OBJECTNESS_MOVED = 0.5  # by INT8, as a share of all of it: this catches a dead model whose AP was low anyway


class MismatchError(IoULabError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name} does not match the checkpoint: {problem}. Nothing was written.")


def probes(meta: ExportMeta, pictures: Sequence[Pixels], batch_size: int) -> Iterator[Pixels]:
    """Batches of the pictures. A dynamic file also gets shapes and a batch size that it was not traced with."""
    width, height = meta.frame
    cases = [(meta.frame, batch_size)]
    if not meta.is_fixed:
        cases += [
            ((width + meta.stride, max(height - meta.stride, meta.stride)), 2),
            ((2 * meta.stride, 3 * meta.stride), 1),
        ]
    for frame, count in cases:
        geometry = InputGeometry(frame, fills_frame=True)
        views = [geometry.views(size_of(picture), meta.stride)[0] for picture in pictures]
        inputs = np.stack(
            [view.apply(resize(picture, view.resized)) for picture, view in zip(pictures, views, strict=True)]
        )
        for start in range(0, len(inputs), count):
            yield np.resize(inputs[start:], (count, *inputs.shape[1:]))


def check_outputs(
    name: str, exports: Sequence[ExportBackend], checkpoint: TorchBackend, precision: str, batches: Sequence[Pixels]
) -> float | None:
    """`exports` are the ways to run one file. Returns the largest gap, which INT8 has no useful bound on."""
    gaps = []
    for pixels in batches:
        wanted = _checkpoints_rows(checkpoint, pixels)
        given = [_exports_rows(name, export, pixels, wanted.shape) for export in exports]
        if precision == "int8":
            moved = np.abs(given[0] - wanted)[..., 4].sum() / max(wanted[..., 4].sum(), len(pixels))
            if moved > OBJECTNESS_MOVED:
                raise MismatchError(
                    name, f"{moved:.0%} of its objectness has moved. Calibrate on images like those it will see"
                )
            wanted = given.pop(0)  # its decode must still be exact
        gaps += [_gap(rows, wanted) for rows in given]
    if not np.max(gaps) <= TOLERANCES[precision]:
        advice = (
            "export it without --half" if precision == "float16" else "a block may branch on its input's values or size"
        )
        raise MismatchError(name, f"its outputs differ by up to {np.max(gaps):.2g}; {advice}")
    return None if precision == "int8" else max(gaps)


def check_ap(name: str, ap: float, checkpoints: float, precision: str) -> None:
    lost = checkpoints - ap
    if lost > min(AP_TOLERANCES[precision], max(NOTABLE_AP_LOSS, AP_SHARE_LOST * checkpoints)):
        advice = {"int8": "; export it without --int8", "float16": "; export it without --half"}.get(precision, "")
        raise MismatchError(name, f"its AP is {ap:.3f}, against {checkpoints:.3f}{advice}")
    if lost > NOTABLE_AP_LOSS:
        log.warning("%s loses %.3f AP.", name, lost)


def _checkpoints_rows(checkpoint: TorchBackend, pixels: Pixels) -> Floats:
    rows = checkpoint.network.head.export_output(checkpoint.forward(pixels), size_of(pixels[0]))
    if not np.isfinite(rows).all():
        raise IoULabError(
            "the checkpoint's own outputs are not finite: its training diverged. Export an earlier epoch."
        )
    return rows


def _exports_rows(name: str, export: ExportBackend, pixels: Pixels, shape: tuple[int, ...]) -> Floats:
    try:
        return np.stack(export.outputs(export.forward(pixels), EVERY_SLOT), dtype=np.float32).reshape(shape)
    except Exception as error:  # noqa: BLE001, each runtime has errors of its own
        size = " x ".join(map(str, pixels.shape[:3]))
        raise MismatchError(name, f"it fails on {size} pixels ({first_line(error)[:200]})") from None


def _gap(given: Floats, wanted: Floats) -> float:
    given, wanted = (rows.clip(max=np.finfo(np.float16).max) for rows in (given, wanted))
    gaps = np.abs(given - wanted)
    gaps[..., :4] /= np.tile(wanted[..., 2:4].clip(SMALLEST_SIDE), 2)
    return float(gaps.max())
