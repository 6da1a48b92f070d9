"""Telling from thumbnails and boxes which images show the same scene.

Every picture of a fixed camera looks like every other. So the objects must agree too, in pixels and in labels.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ioulab.datasets.records import Record
from ioulab.datasets.thumbnails import SIDE, Thumbnails
from ioulab.utils.boxes import Flags, Floats, Ints, pairwise_iou, sizes, whole_pixels

ORIENTATIONS = 8  # flips and quarter turns; a number's bits mean transposed, flipped upside down, and mirrored
NEIGHBOURS = 8  # the most images that each one is compared with, in each of the two searches
IMAGES_AT_ONCE = 2048
BOXES_COMPARED = 100
LEAST_CONTRAST = 0.5  # in grey levels: a flatter thumbnail is mostly rounding
PLAIN_CONTRAST = 1

VIEW_CORRELATION = 0.6
RARE_VIEW = 3  # the most images of one view that are not taken for a fixed camera's

COPY_CORRELATION = 0.9
COPY_IOU = 0.85
COPY_MATCHED_SHARE = 0.8
COPY_ERROR = 8  # the grey levels by which resizing and compression change a thumbnail's cell
BACKGROUND_ERRORS = 3  # objects may differ by this many times the background's error on top of that
VISIBLE_SIDE = 2 / SIDE  # a smaller object may not show in a thumbnail

FRAME_CORRELATION = 0.5
FRAME_IOU = 0.3
FRAME_MATCHED_SHARE = 0.5
LEAST_FRAMES = 5
DRIFT = 1.3  # distant frames of a clip differ at least this many times as much as consecutive ones


class Lookalikes(NamedTuple):
    """These two images look alike as thumbnails."""

    first: int
    second: int
    orientation: int  # it turns the first into the second
    is_common_view: bool  # many images look like these, as a fixed camera's do


class Likeness:
    """This compares the images of a list, which it knows by their indices."""

    def __init__(self, records: Sequence[Record], thumbnails: Thumbnails) -> None:
        self._records = records
        self._thumbnails = thumbnails
        self._details = np.zeros(thumbnails.shape, np.float32)
        for start in range(0, len(records), IMAGES_AT_ONCE):
            self._details[start : start + IMAGES_AT_ONCE] = _details(thumbnails[start : start + IMAGES_AT_ONCE])

    def lookalikes(self) -> Iterator[Lookalikes]:
        """Yield the pairs of images whose thumbnails look alike."""
        picture_features = np.array([_picture_features(details) for details in self._details])
        box_features = np.array([_box_features(record) for record in self._records])
        alike_pictures = _nearest(picture_features)
        neighbours = np.hstack((alike_pictures, _nearest(box_features)))
        for start in range(0, len(neighbours), IMAGES_AT_ONCE):
            details = self._details[start : start + IMAGES_AT_ONCE]
            others = neighbours[start : start + IMAGES_AT_ONCE]
            oriented = np.stack([_oriented(details, orientation) for orientation in range(ORIENTATIONS)], axis=1)
            by_orientation = _flat(self._details[others]) @ _flat(oriented).mT  # (images, neighbours, orientations)
            correlations = by_orientation.max(axis=2)
            view_counts = (correlations[:, : alike_pictures.shape[1]] >= VIEW_CORRELATION).sum(axis=1)
            for row, column in np.argwhere(correlations >= COPY_CORRELATION).tolist():
                orientation = int(by_orientation[row, column].argmax())
                yield Lookalikes(start + row, int(others[row, column]), orientation, view_counts[row] > RARE_VIEW)

    def are_copies(self, pair: Lookalikes) -> bool:
        """Tell whether two images that look alike also show the same objects."""
        first_boxes = _oriented_boxes(relative_boxes(self._records[pair.first]), pair.orientation)
        boxes, is_matched = _matched(first_boxes, relative_boxes(self._records[pair.second]), COPY_IOU)
        labels_agree = is_matched.sum() >= COPY_MATCHED_SHARE * len(boxes)
        may_hide_objects = not labels_agree and (sizes(boxes[~is_matched]) < VISIBLE_SIDE).any()
        first = self._thumbnails[pair.first]
        second = self._thumbnails[pair.second]
        if _is_plain(first):  # by chance, an object on a plain background is often the mirror image of another
            return not may_hide_objects and cv2.absdiff(first, second).max() <= COPY_ERROR

        errors = _errors(_oriented(first, pair.orientation), second)
        if pair.is_common_view and not (labels_agree and len(boxes)):
            return not may_hide_objects and errors.max() <= COPY_ERROR
        is_object = _cells_under(boxes)
        if is_object.mean() > 0.9:
            return not pair.is_common_view or errors.max() <= COPY_ERROR
        background_error = np.quantile(errors[~is_object], 0.9)
        return bool(errors[is_object].max(initial=0) <= COPY_ERROR + BACKGROUND_ERRORS * background_error)

    def clips_in(self, series: Sequence[int]) -> Iterator[list[int]]:
        """Yield each stretch of a numbered series that moves like a video."""
        stretches = [[series[0]]]
        for previous, image in pairwise(series):
            if self._follows(previous, image):
                stretches[-1].append(image)
            else:
                stretches.append([image])
        return (frames for frames in stretches if len(frames) >= LEAST_FRAMES and self._drifts(frames))

    def _follows(self, previous: int, image: int) -> bool:
        """Tell whether the picture and its objects have moved only a little."""
        if np.vdot(self._details[previous], self._details[image]) < FRAME_CORRELATION:
            return False
        previous_boxes = relative_boxes(self._records[previous])
        _, is_matched = _matched(previous_boxes, relative_boxes(self._records[image]), FRAME_IOU)
        return bool(is_matched.sum() >= FRAME_MATCHED_SHARE * len(is_matched))

    def _drifts(self, frames: list[int]) -> bool:
        """Tell whether changes add up over time. They do not when one part after another is put before a camera."""
        details = _flat(self._details[frames])
        lag = len(frames) // 2
        near = np.linalg.norm(details[1:] - details[:-1], axis=1).mean()
        far = np.linalg.norm(details[lag:] - details[:-lag], axis=1).mean()
        return bool(far > DRIFT * near)


def relative_boxes(record: Record) -> Floats:
    """Return the record's xyxy boxes as fractions of the image's sides."""
    return record.boxes / (*record.size, *record.size)


def _local_contrast(thumbnail: Thumbnails) -> Floats:
    grey = thumbnail.astype(np.float32)
    return np.asarray(grey - cv2.blur(grey, (5, 5)))


def _is_plain(thumbnail: Thumbnails) -> bool:
    """Tell whether most of the picture has no detail."""
    return bool((np.abs(_local_contrast(thumbnail)) < PLAIN_CONTRAST).mean() > 0.5)


def _details(thumbnails: Thumbnails) -> Floats:
    """Return each cell's contrast with its surroundings, scaled so that a dot product is a correlation."""
    details = np.array([_local_contrast(thumbnail) for thumbnail in thumbnails])
    has_contrast = details.std(axis=(1, 2), keepdims=True) >= LEAST_CONTRAST
    details /= np.sqrt(np.abs(details) + 1)  # or a frame or black bars would outweigh the picture inside them
    lengths = np.linalg.norm(details, axis=(1, 2), keepdims=True)
    return np.asarray(np.where(has_contrast, details / np.maximum(lengths, 1e-6), 0))


_COARSE_FREQUENCIES = tuple(np.transpose([(row, column) for row in range(6) for column in range(6 - row)][1:]))


def _picture_features(details: Floats) -> Floats:
    """Return the strengths of the picture's coarse patterns, which no flip or quarter turn changes."""
    strengths = np.abs(cv2.dct(details))
    ordered = np.where(np.tri(SIDE, dtype=bool), np.maximum(strengths, strengths.T), np.minimum(strengths, strengths.T))
    return np.asarray(ordered[_COARSE_FREQUENCIES])


def _box_features(record: Record) -> list[float]:
    """Return the mean box's size and its distance from the centre, which no flip or quarter turn changes."""
    left, top, right, bottom = (relative_boxes(record).sum(axis=0) / max(len(record.boxes), 1)).tolist()
    return sorted((abs(left + right - 1), abs(top + bottom - 1))) + sorted((right - left, bottom - top))


def _nearest(features: Floats) -> Ints:
    """Return the indices of the `NEIGHBOURS` nearest rows to each row. The first row that equals it is among them."""
    from scipy.spatial import KDTree  # it is slow to import, and a cached search does not need it

    # A tree of many equal rows, or an exact search of one, would take quadratic time.
    distinct, first_rows, distinct_of_row = np.unique(features, axis=0, return_index=True, return_inverse=True)
    ranks = list(range(1, min(NEIGHBOURS, len(distinct)) + 1))
    _, nearest = KDTree(distinct).query(distinct, ranks, eps=3)
    return np.asarray(first_rows[nearest][distinct_of_row.ravel()])


def _flat(pictures: Floats) -> Floats:
    return pictures.reshape(*pictures.shape[:-2], SIDE * SIDE)


def _oriented(pictures: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return the (..., SIDE, SIDE) pictures in that orientation."""
    if orientation & 4:
        pictures = pictures.mT
    if orientation & 2:
        pictures = pictures[..., ::-1, :]
    return pictures[..., ::-1] if orientation & 1 else pictures


def _oriented_boxes(boxes: Floats, orientation: int) -> Floats:
    """Return relative boxes where they are after `_oriented`."""
    left, top, right, bottom = boxes.T
    if orientation & 4:
        left, top, right, bottom = top, left, bottom, right
    if orientation & 2:
        top, bottom = 1 - bottom, 1 - top
    if orientation & 1:
        left, right = 1 - right, 1 - left
    return np.column_stack((left, top, right, bottom))


def _matched(first: Floats, second: Floats, least_iou: float) -> tuple[Floats, Flags]:
    """Return some boxes of both images, and whether each one overlaps a box of the other image by that IoU."""
    boxes = []
    best_ious = []
    for own, others in ((first, second), (second, first)):
        boxes.append(own[:BOXES_COMPARED])
        best_ious.append(pairwise_iou(boxes[-1], others).max(axis=1, initial=0))
    return np.concatenate(boxes), np.concatenate(best_ious) >= least_iou


def _errors(first: Thumbnails, second: Thumbnails) -> Floats:
    """Return each cell's difference in grey levels, once both thumbnails have the same brightness and contrast."""
    first_centred = first - first.mean()
    second_centred = second - second.mean()
    gain = np.sqrt(second.std() / first.std())
    return np.asarray(np.abs(first_centred * gain - second_centred / gain))


def _cells_under(boxes: Floats) -> Flags:
    is_covered = np.zeros((SIDE, SIDE), bool)
    for left, top, right, bottom in whole_pixels(boxes * SIDE).tolist():
        is_covered[top:bottom, left:right] = True
    return is_covered
