"""detect.py: find objects in images, videos and streams, and save what was found."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from ioulab.config.options.detection import DetectOptions
from ioulab.datasets.loading import load_dataset
from ioulab.errors import IoULabError
from ioulab.imaging.images import Pixels
from ioulab.inference.detector import Detector
from ioulab.inference.frames import FrameResult
from ioulab.inference.heat_maps import HeatMapper
from ioulab.inference.loading import LoadedModel
from ioulab.inference.outputs import ResultWriter
from ioulab.inference.prelabels import DATASET_FOLDER, saving_dataset
from ioulab.inference.source_reader import SourceReader
from ioulab.inference.sources import MediaSource, find_sources
from ioulab.inference.viewer import Viewer
from ioulab.system.concurrency import prefetch
from ioulab.system.run_folders import Ledger, make_run_folder
from ioulab.system.tables import counted, printable

log = logging.getLogger(__name__)
WRITING_THREADS = 2


def run_detection(options: DetectOptions) -> None:
    """Detect in every source, and save the results.

    An unreadable source is reported and skipped. The run then raises once the other sources are done.
    """
    detector = Detector(options)
    model = detector.model
    heat_mapper = HeatMapper(detector) if options.visualize else None
    sources = find_sources(options.source or _validation_images(model, options.data))
    classes = counted(len(detector.names), "class", "classes")
    log.info("Model: %s, loss %s, on %s", classes, model.meta.loss, model.backend.description)
    positions = {source: f"{number}/{len(sources)}" for number, source in enumerate(sources, 1)}
    failures = []

    def on_error(error: IoULabError) -> None:
        if len(sources) == 1:
            raise error
        log.warning("%s", printable(str(error)))
        failures.append(error)

    with contextlib.ExitStack() as stack:
        viewer = stack.enter_context(contextlib.closing(Viewer())) if options.view_img else None
        folder = _output_folder(options, sources)
        stack.enter_context(_summary_at_end(detector, folder))
        writer = stack.enter_context(ResultWriter(Ledger(folder), sources, detector.names, options, heat_mapper))
        prelabelled = None
        if options.save_dataset:
            prelabelled = stack.enter_context(saving_dataset(folder, sources, detector, options))
        # A saved video keeps the source's frame rate, so the frames between strides are needed too.
        reader = SourceReader(detector.frame_detector, options.vid_stride, on_error, not options.nosave)
        frame_results = stack.enter_context(contextlib.closing(reader.results(sources)))
        for frame_result, drawing in _written(frame_results, writer):
            writer.append(frame_result, drawing)
            if frame_result.is_detected and prelabelled:
                prelabelled.add(frame_result)
            if frame_result.is_detected:
                _log_result(frame_result, positions[frame_result.source])
            if viewer and drawing is not None:
                viewer.show(drawing, frame_result.source.shown, is_still=not frame_result.frame_info)
                if viewer.dismissed:
                    break
    if failures:
        raise IoULabError(f"{len(failures)} of {counted(len(sources), 'file')} could not be read; see above.")


def _log_result(frame_result: FrameResult, position: str) -> None:
    source = frame_result.source
    frame = f" frame {frame_result.frame_info.number}" if frame_result.frame_info else ""
    log.info("%s", printable(f"{source.kind} {position} {source.shown}{frame}: {frame_result.result.summary()}"))


def _written(frame_results: Iterator[FrameResult], writer: ResultWriter) -> Iterator[tuple[FrameResult, Pixels | None]]:
    """Write each frame's own files while the network runs on, and yield the frame with its drawing."""

    def write(frame_result: FrameResult) -> tuple[FrameResult, Pixels | None]:
        return frame_result, writer.write_own_files(frame_result)

    for is_live, group in groupby(frame_results, lambda frame_result: frame_result.is_live):
        yield from prefetch(write, group, 0 if is_live else WRITING_THREADS)  # a live frame must not wait in a queue


@contextlib.contextmanager
def _summary_at_end(detector: Detector, folder: Path) -> Iterator[None]:
    """Log the speed and the results' folder, except after an error. Ctrl-C is how a live source normally ends."""
    has_failed = False
    try:
        yield
    except Exception:
        has_failed = True
        raise
    finally:
        if detector.predictor.stopwatch.images and not has_failed:
            log.info("%s\nResults saved to %s", detector.predictor.speed_line(), folder)


def _validation_images(model: LoadedModel, data: Path | None) -> list[str]:
    data = data or model.training_data()
    if data is None:
        raise IoULabError("give --source: an image, a video, a folder, a glob or a stream's address.")
    log.info("No --source: using the validation images of %s", data)
    dataset = load_dataset(
        data, ("val",), skip_bad=True, divide=lambda whole: model.trained().with_own_val(whole), reports_leaks=False
    )
    return [str(record.path) for record in dataset.splits["val"]]


def _output_folder(options: DetectOptions, sources: Sequence[MediaSource]) -> Path:
    folder = make_run_folder(options.project, options.name, options.exist_ok)
    parents = {source.location.parent for source in sources if isinstance(source.location, Path)}
    if folder.resolve() in {parent.resolve() for parent in parents}:
        raise IoULabError(f"{folder} holds sources, which the results would overwrite. Choose another --name.")
    if options.save_dataset and (folder / DATASET_FOLDER).exists():
        raise IoULabError(f"{folder / DATASET_FOLDER} exists, and may have been corrected. Choose another --name.")
    return folder
