"""How a model's AP depends on the size of objects, and on the image size."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ioulab.audit.opinion import zoomed
from ioulab.datasets.records import counted_objects
from ioulab.diagnosis.training_run import NoEvidenceError
from ioulab.errors import IoULabError
from ioulab.evaluation.matching import Matching
from ioulab.evaluation.resampling import interval, resampled_ap
from ioulab.inference.predictor import Predictor
from ioulab.utils.boxes import Detections, areas

TINY = 16  # pixels of the network's input, which is two cells of the usual finest grid
LARGE = 3 * TINY
COCO_SMALL = 32  # COCO's bounds are in the same ratio, so boxes that are scaled by this over TINY fall into our bands
BANDS = {"APs": f"under {TINY} px", "APm": f"{TINY} to {LARGE} px", "APl": f"over {LARGE} px"}
ZOOMS = (0.75, 1.25, 1.5)


@dataclass(frozen=True)
class SizeBand:
    """Holds the score on the objects of one range of sizes. A size is the root of a box's area at the input."""

    name: str
    objects: int
    weight: float  # the band's share of mAP, in which each class counts alike
    ap: float | None  # None if it has no objects


@dataclass(frozen=True)
class ImageSizes:
    """Holds the mAP50-95 of the same weights at several image sizes."""

    ap_by_size: dict[int, float]
    own_size: int
    best_size: int
    gain_interval: tuple[float, float]  # of the best size over the own, from resampling the images

    @property
    def gain(self) -> float:
        """Return what the best size gains over the own."""
        return self.ap_by_size[self.best_size] - self.ap_by_size[self.own_size]


def size_bands(matching: Matching, predictor: Predictor) -> list[SizeBand]:
    """Score the tiny, the middling and the large objects, by their size as the network sees them."""
    records = []
    image_detections = []
    for record, found in zip(matching.records, matching.image_detections, strict=True):
        scale = COCO_SMALL / TINY * max(predictor.geometry.resized(record.size)) / max(record.size)
        boxes = scale * record.boxes
        records.append(dataclasses.replace(record, boxes=boxes, areas=areas(boxes)))
        image_detections.append(Detections(scale * found.boxes, found.scores, found.classes))
    coco = Matching(records, image_detections, matching.class_count, matching.detection_limit).coco_metrics()

    _, boxes, classes = counted_objects(records)
    bands = np.digitize(np.sqrt(areas(boxes)) * TINY / COCO_SMALL, (TINY, LARGE))
    weights = 1 / (np.bincount(classes)[classes] * len(matching.scored_classes))
    result = []
    for index, (key, name) in enumerate(BANDS.items()):
        is_in_band = bands == index
        ap = coco[key] if is_in_band.any() else None
        result.append(SizeBand(name, int(is_in_band.sum()), float(weights[is_in_band].sum()), ap))
    return result


def other_image_sizes(own: Matching, predictor: Predictor, match: Callable[[Predictor], Matching]) -> ImageSizes:
    """Run the model at other sizes. `match` scores a predictor on the images of `own`."""
    if predictor.geometry.fills_frame:
        raise NoEvidenceError("this export takes only one size")
    own_size = max(predictor.geometry.frame)
    matchings = {own_size: own}
    for zoom in ZOOMS:
        other = zoomed(predictor, zoom)
        if max(other.geometry.frame) not in matchings:
            try:
                matchings[max(other.geometry.frame)] = match(other)
            except IoULabError as error:
                raise NoEvidenceError(f"the model fails {other.geometry} ({str(error).rstrip('.')})") from None
    ap_by_size = {size: matching.coco_metrics()["AP"] for size, matching in matchings.items()}
    best_size = max(ap_by_size, key=ap_by_size.__getitem__)
    bounds = (0.0, 0.0)
    if best_size != own_size:
        bounds = interval(resampled_ap(list(matchings[best_size].rankings())) - resampled_ap(list(own.rankings())))
    return ImageSizes(dict(sorted(ap_by_size.items())), own_size, best_size, bounds)
