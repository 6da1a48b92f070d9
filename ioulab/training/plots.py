"""A training run's plots, and the images of its first batches."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.records import counted_objects
from ioulab.imaging.charts import as_text, chart_colour, new_figure, save_figure
from ioulab.imaging.drawing import Marks, Panel, sample_sheet
from ioulab.imaging.images import write_image
from ioulab.imaging.sample_choice import MOST_SHEET_IMAGES, SHEET_IMAGES
from ioulab.training.augment.render_opencv import render_batch
from ioulab.training.history import METRIC_TITLES, METRICS, History
from ioulab.training.inputs import TrainingData
from ioulab.training.loader import TrainLoader
from ioulab.utils.assign import Targets
from ioulab.utils.boxes import Floats, Ints, to_cxcywh
from ioulab.utils.head_spec import Anchors

BATCHES_DRAWN = 3
MOST_TRIED_SAMPLES = 1000  # a crop may lose the object that a sample was planned for
IGNORED_COLOUR = (255, 255, 255)
MOST_NAMED_BARS = 30  # with more classes, the bars are numbered


def draw_inputs(folder: Path, data: TrainingData, anchors: Anchors) -> None:
    """Plot the labels' statistics, and draw the first augmented batches. The first sheet shows every class."""
    names = data.dataset.names
    _plot_labels(folder / "labels.jpg", data.train_images, names, anchors)
    for index, batch in enumerate(islice(data.loader.batches(0), BATCHES_DRAWN)):
        images = batch.pixels[:SHEET_IMAGES].cpu().numpy()
        panels = [Panel(pixels, _target_marks(batch.targets, image, names)) for image, pixels in enumerate(images)]
        if index == 0:
            shown = batch.targets.classes[batch.targets.images < len(images)]
            panels += islice(_panels_of_other_classes(data.loader, shown, names), MOST_SHEET_IMAGES - len(panels))
        write_image(folder / f"train_batch{index}.jpg", sample_sheet(panels))


def _panels_of_other_classes(loader: TrainLoader, shown: Ints, names: Sequence[str]) -> Iterator[Panel]:
    """Yield augmented samples until each class that is not yet shown has been in one."""
    image_indices, _, classes = counted_objects(loader.images.records)
    missing = np.setdiff1d(classes, shown)
    size = (loader.settings.imgsz, loader.settings.imgsz)
    rng = np.random.default_rng(loader.settings.seed)
    for _ in range(MOST_TRIED_SAMPLES):
        if not len(missing):
            return
        image = int(rng.choice(image_indices[classes == rng.choice(missing)]))
        plan = loader.augmenter.plan(image, size, 1.0, loader.mosaic_epochs > 0, rng)
        targets = loader.augmenter.targets([plan])
        if len(added := np.intersect1d(missing, targets.classes)):
            missing = np.setdiff1d(missing, added)
            title = "added to show " + ", ".join(names[class_id] for class_id in added)
            yield Panel.shrunk(render_batch([plan], loader.images)[0], _target_marks(targets, 0, names), title)


def _target_marks(targets: Targets, image: int, names: Sequence[str]) -> Marks:
    """Return the marks of one image's objects, and then of its ignored regions."""
    is_in_image = targets.images == image
    objects = Marks.of_objects(targets.boxes[is_in_image], targets.classes[is_in_image], names)
    regions = targets.ignored.boxes[targets.ignored.images == image]
    return objects + Marks.plain(regions, IGNORED_COLOUR, "ignored")


def _plot_labels(path: Path, images: ImageCache, names: Sequence[str], anchors: Anchors) -> None:
    figure, (count_axes, centre_axes, size_axes) = new_figure(14, 4.6, columns=3)
    image_indices, boxes, classes = counted_objects(images.records)
    image_sizes = np.array([record.size for record in images.records])
    _plot_class_counts(count_axes, classes, names)
    _plot_centres(centre_axes, to_cxcywh(boxes)[:, :2] / image_sizes[image_indices])
    _plot_sizes(size_axes, images.box_sizes(), images.geometry.frame[0], anchors)
    save_figure(figure, path)


def _plot_class_counts(axes: Axes, classes: Ints, names: Sequence[str]) -> None:
    class_ids = range(len(names))
    counts = np.bincount(classes, minlength=len(names))
    axes.bar(class_ids, counts, color=[chart_colour(class_id) for class_id in class_ids])
    axes.set_title("Objects per class")
    if len(names) <= MOST_NAMED_BARS:
        axes.set_xticks(class_ids, map(as_text, names), rotation=45, ha="right", rotation_mode="anchor")


def _plot_centres(axes: Axes, centres: Floats) -> None:
    axes.hist2d(centres[:, 0], centres[:, 1], bins=40, range=((0, 1), (0, 1)), cmap="Blues")
    axes.set(title="Box centres, relative to the image", xlabel="x", ylabel="y", ylim=(1, 0))


def _plot_sizes(axes: Axes, box_sizes: Floats, image_size: int, anchors: Anchors) -> None:
    widths, heights = box_sizes.T
    axes.hist2d(widths, heights, bins=60, range=((0, image_size), (0, image_size)), cmap="Blues", norm="log")
    axes.set(title=f"Box sizes at {image_size} px", xlabel="width", ylabel="height")
    if anchors:
        anchor_widths, anchor_heights = np.reshape(anchors, (-1, 2)).T
        axes.scatter(anchor_widths, anchor_heights, marker="x", color=chart_colour(3), label="anchors")
        axes.legend(frameon=False)


def plot_results(path: Path, history: History, title: str) -> None:
    """Plot each loss term and each metric by epoch. Epochs count from 1, as on the screen."""
    top_row = (*history.train_losses, *METRICS[:2])
    bottom_row = (*history.val_losses, *METRICS[2:])
    metric_titles = dict(zip(METRICS, METRIC_TITLES, strict=True))
    figure, panels = new_figure(14, 6, rows=2, columns=len(top_row))
    for axes, column in zip(panels, top_row + bottom_row, strict=True):
        rows = [row for row in history.rows if column in row]
        group = column.partition("/")[0]
        colour = chart_colour(("train", "val", "metrics").index(group))
        axes.plot([row["epoch"] + 1 for row in rows], [row[column] for row in rows], ".-", color=colour)
        axes.set_title(metric_titles.get(column, column), size=11)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid(alpha=0.25)
    figure.suptitle(as_text(title))
    figure.supxlabel("epoch", size=10)
    save_figure(figure, path)
