"""Telling the exports that IoULab wrote from other programs' files, which are never replaced or removed."""

import contextlib
import json
import zipfile
from pathlib import Path
from xml.etree import ElementTree

from ioulab.checkpoints.metadata import OWN_KEY
from ioulab.inference.backends.openvino_backend import METADATA
from ioulab.inference.backends.torchscript_backend import CONFIG
from ioulab.system.files import EXPORT_ENDINGS


def remove_own_exports(checkpoint: Path) -> None:
    """Remove IoULab's exports of a checkpoint that is being replaced, as they would pass for the new model's."""
    for kind, ending in EXPORT_ENDINGS.items():
        place = checkpoint.with_name(checkpoint.stem + ending)
        if not place.exists() or not may_replace(kind, place, checkpoint.stem):
            continue
        if place.is_file():
            place.unlink()
            continue
        for suffix in (".bin", ".yaml", ".xml"):
            (place / (checkpoint.stem + suffix)).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the user keeps something else there
            place.rmdir()


def may_replace(kind: str, place: Path, stem: str) -> bool:
    """Tell whether an export of that kind can go to `place`, which exists, without replacing another program's."""
    if kind == "onnx":
        return place.is_file() and _is_own_onnx(place)
    if kind == "torchscript":
        return place.is_file() and _is_own_torchscript(place)
    if not place.is_dir():
        return False
    holds_a_model = any(place.glob("*.xml")) or any((place / (stem + end)).exists() for end in (".bin", ".yaml"))
    return not holds_a_model or _is_own_openvino(place / f"{stem}.xml")


def _is_own_onnx(path: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        return any(entry.key == OWN_KEY for entry in onnx.load(path, load_external_data=False).metadata_props)
    except DecodeError:
        return False


def _is_own_torchscript(path: Path) -> bool:
    """Reads the archive's metadata, and runs none of its code."""
    try:
        with zipfile.ZipFile(path) as archive:
            configs = [name for name in archive.namelist() if name.endswith(f"/extra/{CONFIG}")]
            return any(OWN_KEY in json.loads(archive.read(name)) for name in configs)
    except (zipfile.BadZipFile, ValueError, TypeError):
        return False


def _is_own_openvino(xml: Path) -> bool:
    try:
        return ElementTree.parse(xml).find(f"rt_info/{METADATA}/{OWN_KEY}") is not None
    except (FileNotFoundError, ElementTree.ParseError):
        return False
