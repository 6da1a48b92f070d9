"""The released weights that are downloaded when a user names them."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from ioulab.system.download import download, mirrored

log = logging.getLogger(__name__)


class Release(NamedTuple):
    """A set of weights that one program's makers publish at one address."""

    names: str  # a regular expression
    owner: str
    address: str


_ASSETS = "https://github.com/ultralytics/assets/releases/download/"
RELEASES = (
    Release(r"yolov5[nsmlx]6?\.pt", "YOLOv5's", "https://github.com/ultralytics/yolov5/releases/download/v7.0/"),
    Release(r"(yolov5[nsmlx]6?u|yolov8[nsmlx]|yolo11[nsmlx])\.pt", "Ultralytics'", _ASSETS + "v8.3.0/"),
    Release(r"yolo26[nsmlx]\.pt", "Ultralytics'", _ASSETS + "v8.4.0/"),
)


def release_of(name: str) -> Release | None:
    """Return the release that has a file of that name."""
    return next((release for release in RELEASES if re.fullmatch(release.names, name)), None)


def download_if_official(path: Path) -> None:
    """Download the file if it is missing and has the name of released weights."""
    release = release_of(path.name)
    if release and not path.exists():
        log.info(
            "Downloading %s %s. Its makers' copyleft licence applies to it, and not IoULab's.", release.owner, path.name
        )
        download(mirrored(release.address + path.name), path)
