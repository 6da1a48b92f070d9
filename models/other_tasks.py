"""Ultralytics' models that are not detectors of upright boxes. Their yamls, checkpoints and exports are refused."""

from typing import NamedTuple


class OtherTask(NamedTuple):
    """One such kind of model, with the name that each kind of file has for it."""

    description: str
    in_export: str  # the `task` in its metadata
    in_yaml: str  # the module of its last layer
    in_checkpoint: str  # the class of its pickled model


OTHER_TASKS = (
    OtherTask("a segmentation model", "segment", "Segment", "SegmentationModel"),
    OtherTask("a pose model", "pose", "Pose", "PoseModel"),
    OtherTask("an oriented-box (OBB) model", "obb", "OBB", "OBBModel"),
    OtherTask("a classification model", "classify", "Classify", "ClassificationModel"),
)
