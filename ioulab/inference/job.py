"""detect.py: find objects in images, and save what was found."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ioulab.checkpoint import Model, latest_weights, load_model
from ioulab.concurrency import prefetch
from ioulab.datasets.classes import is_numbered
from ioulab.datasets.loading import describe, load_dataset
from ioulab.devices import choose_device, describe_device
from ioulab.errors import IoULabError, suggestion
from ioulab.files import make_run_folder, unique_names
from ioulab.images import Pixels, UnreadableImageError, read_image, size_of
from ioulab.inference.backend import TorchBackend
from ioulab.inference.letterbox import stride_multiple
from ioulab.inference.outputs import CSV_HEADER, ImageWriter, csv_rows
from ioulab.inference.predictor import Input, Predictor
from ioulab.inference.sources import find_images
from ioulab.options import DetectOptions
from ioulab.plugins import load_plugins
from ioulab.tables import counted, csv_text, printable
from ioulab.utils.boxes import Detections
from ioulab.utils.nms import Selection

log = logging.getLogger(__name__)
WORKERS = 2  # each holds full-size images, and the network is the slow step


@dataclass(frozen=True)
class Picture:
    source: Path
    name: Path  # of its outputs
    pixels: Pixels
    input: Input


def run_detection(options: DetectOptions) -> Path:
    """Returns the run's folder. Unreadable files are passed over, and raise once the others are done."""
    load_plugins(options.plugin)
    model = _with_names(load_model(options.weights or latest_weights()), options.data)
    sources = find_images(options.source) if options.source else _validation_images(options.data or model.data)
    predictor = _build_predictor(model, options)
    folder = _claim_folder(options, sources)
    writer, table, done = ImageWriter(folder, model.names, options), folder / "predictions.csv", 0

    def save(result: tuple[Picture, Detections]) -> tuple[Picture, Detections]:
        writer.write(result[0].name, result[0].pixels, result[1])
        return result

    if options.save_csv:
        table.write_text(csv_text([CSV_HEADER]), encoding="utf-8")
    results = prefetch(save, _predict(predictor, _read(sources, predictor)), WORKERS)
    for done, (picture, found) in enumerate(results, 1):
        log.info("%s", printable(f"image {done}/{len(sources)} {picture.source}: {_summary(found, model.names)}"))
        if options.save_csv:
            with table.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(csv_text(csv_rows(picture.source, picture.name, found, model.names)))
    if done:
        log.info("%s\nResults saved to %s", predictor.speed_line(), folder)
    if done < len(sources):
        raise IoULabError(f"{len(sources) - done} of {counted(len(sources), 'file')} could not be read; see above.")
    return folder


def _with_names(model: Model, data: Path | None) -> Model:
    if data is None:
        return model
    if not is_numbered(model.names):
        log.info("The checkpoint names its own classes, so --data does not.")
        return model
    names = describe(data).names or load_dataset(data, ("val",)).names
    if len(names) != len(model.names):
        raise IoULabError(f"--data {data} has {len(names)} classes, and the model {len(model.names)}.")
    return dataclasses.replace(model, names=names)


def _validation_images(data: Path | None) -> list[Path]:
    if data is None:
        raise IoULabError("give --source: an image, a folder or a glob.")
    log.info("No --source: using the validation images of %s", data)
    return [record.path for record in load_dataset(data, ("val",), skip_bad=True).splits["val"]]


def _build_predictor(model: Model, options: DetectOptions) -> Predictor:
    device = choose_device(options.device)
    sides = [stride_multiple(side, model.network.stride) for side in options.imgsz or (model.image_size,)]
    classes = tuple(_class_number(written, model.names) for written in options.classes) or None
    selection = Selection(
        options.conf_thres, options.iou_thres, options.max_det, agnostic=options.agnostic_nms, classes=classes
    )
    log.info(
        "Model: %s, loss %s, on %s", counted(len(model.names), "class", "classes"), model.loss, describe_device(device)
    )
    return Predictor(TorchBackend(model.network, device, options.half), (sides[-1], sides[0]), selection)


def _class_number(written: str, names: Sequence[str]) -> int:
    if written.isdecimal() and int(written) < len(names):
        return int(written)
    if written in names:
        return names.index(written)
    listing = ", ".join(f"{number} {name}" for number, name in enumerate(names))
    raise IoULabError(f"--classes: the model has no class '{written}'.{suggestion(written, names)} It has: {listing}.")


def _claim_folder(options: DetectOptions, sources: Sequence[Path]) -> Path:
    folder = make_run_folder(options.project, options.name, options.exist_ok)
    if folder.resolve() in {parent.resolve() for parent in {source.parent for source in sources}}:
        raise IoULabError(f"{folder} holds source images, which the results would overwrite. Choose another --name.")
    return folder


def _read(sources: Sequence[Path], predictor: Predictor) -> Iterator[Picture]:
    def read(named: tuple[Path, str]) -> Picture | UnreadableImageError:
        source, stem = named
        try:
            pixels = read_image(source)
        except UnreadableImageError as error:
            return error
        return Picture(
            source, Path(stem + (source.suffix or ".jpg")), pixels, predictor.prepare(pixels, size_of(pixels))
        )

    for result in prefetch(read, zip(sources, unique_names([path.stem for path in sources]), strict=True), WORKERS):
        if isinstance(result, Picture):
            yield result
        else:
            log.warning("%s", result)


def _predict(predictor: Predictor, pictures: Iterable[Picture]) -> Iterator[tuple[Picture, Detections]]:
    for batch in _batches(pictures, predictor.backend.batch_size(predictor.frame)):
        yield from zip(batch, predictor.predict([picture.input for picture in batch]), strict=True)


def _batches(pictures: Iterable[Picture], limit: int) -> Iterator[list[Picture]]:
    """Runs of one padded shape, in order."""
    batch: list[Picture] = []
    for picture in pictures:
        if batch and (len(batch) == limit or picture.input.letterbox.padded != batch[0].input.letterbox.padded):
            yield batch
            batch = []
        batch.append(picture)
    if batch:
        yield batch


def _summary(found: Detections, names: Sequence[str]) -> str:
    counts = sorted(Counter(found.classes.tolist()).items())
    return ", ".join(f"{count} {names[number]}" for number, count in counts) or "no detections"
