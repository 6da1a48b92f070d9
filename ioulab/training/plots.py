"""A training run's pictures."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from matplotlib.ticker import MaxNLocator

from ioulab.datasets.image_cache import ImageCache
from ioulab.datasets.records import counted_objects
from ioulab.imaging.charts import as_text, chart_colour, new_figure, save_figure
from ioulab.imaging.drawing import Marks, Panel, contact_sheet
from ioulab.imaging.images import write_image
from ioulab.training.history import METRICS, History
from ioulab.training.inputs import TrainingData
from ioulab.training.loader import Batch
from ioulab.utils.boxes import to_cxcywh
from ioulab.utils.head_spec import Anchors

BATCH_PICTURES, SHEET_IMAGES, NAMED_BARS = 3, 16, 30


def draw_inputs(folder: Path, data: TrainingData, anchors: Anchors) -> None:
    """Draw the labels' statistics, and the first augmented batches."""
    names = data.dataset.names
    _plot_labels(folder / "labels.jpg", data.train_images, names, anchors)
    for index, batch in enumerate(islice(data.loader.batches(0), BATCH_PICTURES)):
        _draw_batch(folder / f"train_batch{index}.jpg", batch, names)


def _draw_batch(path: Path, batch: Batch, names: Sequence[str]) -> None:
    images, classes, boxes = batch.targets
    panels = [
        Panel(pixels, Marks.of_objects(boxes[images == number], classes[images == number], names))
        for number, pixels in enumerate(batch.pixels[:SHEET_IMAGES].cpu().numpy())
    ]
    write_image(path, contact_sheet(panels))


def _plot_labels(path: Path, images: ImageCache, names: Sequence[str], anchors: Anchors) -> None:
    figure, (counts, centres, shapes) = new_figure(14, 4.6, columns=3)
    owners, boxes, classes = counted_objects(images.records)
    instances = np.bincount(classes, minlength=len(names))
    counts.bar(range(len(names)), instances, color=[chart_colour(number) for number in range(len(names))])
    counts.set_title("Objects per class")
    if len(names) <= NAMED_BARS:
        counts.set_xticks(range(len(names)), map(as_text, names), rotation=45, ha="right", rotation_mode="anchor")
    places = to_cxcywh(boxes)[:, :2] / np.array([record.size for record in images.records])[owners]
    centres.hist2d(places[:, 0], places[:, 1], bins=40, range=((0, 1), (0, 1)), cmap="Blues")
    centres.set(title="Centres, as shares of the image", xlabel="x", ylabel="y", ylim=(1, 0))
    side, (widths, heights) = images.geometry.frame[0], images.box_sizes().T
    shapes.hist2d(widths, heights, bins=60, range=((0, side), (0, side)), cmap="Blues", norm="log")
    shapes.scatter(*np.reshape(anchors, (-1, 2)).T, marker="x", color=chart_colour(3), label="anchors")
    shapes.set(title=f"Sizes at {side} px", xlabel="width", ylabel="height")
    shapes.legend(frameon=False)
    save_figure(figure, path)


def plot_results(path: Path, history: History, title: str) -> None:
    """Plot each loss term and each metric by epoch. Epochs count from 1, as on the screen."""
    columns = (*history.train_losses, *METRICS[:2], *history.val_losses, *METRICS[2:])
    figure, panels = new_figure(14, 6, rows=2, columns=len(columns) // 2)
    for axes, column in zip(panels, columns, strict=True):
        rows = [row for row in history.rows if column in row]
        colour = chart_colour(("train", "val", "metrics").index(column.partition("/")[0]))
        axes.plot([row["epoch"] + 1 for row in rows], [row[column] for row in rows], ".-", color=colour)
        axes.set_title(column, size=11)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        axes.grid(alpha=0.25)
    figure.suptitle(as_text(title))
    figure.supxlabel("epoch", size=10)
    save_figure(figure, path)
