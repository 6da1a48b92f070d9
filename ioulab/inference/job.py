"""detect.py: find objects in images, videos and streams, and save what was found."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from ioulab.config.options.inference import DetectOptions
from ioulab.datasets.loading import load_dataset
from ioulab.errors import IoULabError
from ioulab.imaging.images import Pixels
from ioulab.inference.detector import Detector, FrameResult
from ioulab.inference.outputs import Outputs
from ioulab.inference.sources import Source, find_sources
from ioulab.inference.viewer import Viewer
from ioulab.system.concurrency import prefetch
from ioulab.system.run_folders import Ledger, make_run_folder
from ioulab.system.tables import counted, printable

log = logging.getLogger(__name__)
WRITERS = 2


def run_detection(options: DetectOptions) -> None:
    """Unreadable sources are named and passed over, and raise once the others are done."""
    detector = Detector(options)
    sources = find_sources(options.source or _validation_images(options.data or detector.weights.training_data()))
    device = detector.predictor.backend.description
    log.info("Model: %s, loss %s, on %s", counted(len(detector.names), "class", "classes"), detector.model.loss, device)
    failures, numbers = [], {source: number for number, source in enumerate(sources, 1)}

    def on_error(error: IoULabError) -> None:
        if len(sources) == 1:
            raise error
        log.warning("%s", printable(str(error)))
        failures.append(error)

    with contextlib.ExitStack() as stack:
        viewer = stack.enter_context(contextlib.closing(Viewer())) if options.view_img else None
        folder = _claim_folder(options, sources)
        stack.enter_context(_signing_off(detector, folder))
        outputs = stack.enter_context(Outputs(Ledger(folder), sources, detector.names, options))
        # A saved video keeps the source's rate, so the frames between strides are needed too.
        watch = detector.watch(sources, options.vid_stride, on_error, every_frame=not options.nosave)
        for frame_result, drawing in _written(stack.enter_context(contextlib.closing(watch)), outputs):
            outputs.append(frame_result, drawing)
            if frame_result.is_fresh:
                frame = f" frame {frame_result.frame_info.number}" if frame_result.frame_info else ""
                place = f"{frame_result.source.kind} {numbers[frame_result.source]}/{len(sources)} {frame_result.source.shown}"
                log.info("%s", printable(f"{place}{frame}: {frame_result.result.summary()}"))
            if viewer and drawing is not None:
                viewer.show(drawing, frame_result.source.shown, is_still=not frame_result.frame_info)
                if viewer.dismissed:
                    break
    if failures:
        raise IoULabError(f"{len(failures)} of {counted(len(sources), 'file')} could not be read; see above.")


def _written(frame_results: Iterator[FrameResult], outputs: Outputs) -> Iterator[tuple[FrameResult, Pixels | None]]:
    """Files are written while the network runs on. A live frame must not wait in that queue."""
    for is_live, group in groupby(frame_results, lambda frame_result: frame_result.is_live):
        yield from prefetch(lambda seen: (seen, outputs.write_own_files(seen)), group, 0 if is_live else WRITERS)


@contextlib.contextmanager
def _signing_off(detector: Detector, folder: Path) -> Iterator[None]:
    """Says where the results are, after Ctrl-C too, which is how a live source ends, but not after an error."""
    has_failed = False
    try:
        yield
    except Exception:
        has_failed = True
        raise
    finally:
        if detector.predictor.stopwatch.images and not has_failed:
            log.info("%s\nResults saved to %s", detector.predictor.speed_line(), folder)


def _validation_images(data: Path | None) -> list[str]:
    if data is None:
        raise IoULabError("give --source: an image, a video, a folder, a glob or a stream's address.")
    log.info("No --source: using the validation images of %s", data)
    return [str(record.path) for record in load_dataset(data, ("val",), skip_bad=True).splits["val"]]


def _claim_folder(options: DetectOptions, sources: Sequence[Source]) -> Path:
    folder = make_run_folder(options.project, options.name, options.exist_ok)
    parents = {source.place.parent for source in sources if isinstance(source.place, Path)}
    if folder.resolve() in {parent.resolve() for parent in parents}:
        raise IoULabError(f"{folder} holds sources, which the results would overwrite. Choose another --name.")
    return folder
