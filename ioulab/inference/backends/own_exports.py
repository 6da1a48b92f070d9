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


def remove_own_exports(checkpoint: Path) -> list[Path]:
    """Remove IoULab's exports of a checkpoint that is being replaced, as they would pass for the new model's.

    Return their paths. A folder that also holds files of the user's still exists.
    """
    own_exports = []
    for kind, ending in EXPORT_ENDINGS.items():
        export = checkpoint.with_name(checkpoint.stem + ending)
        if not export.exists() or not may_replace(kind, export, checkpoint.stem):
            continue
        own_exports.append(export)
        if export.is_file():
            export.unlink()
            continue
        for suffix in (".bin", ".yaml", ".xml"):
            (export / (checkpoint.stem + suffix)).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # the user keeps something else there
            export.rmdir()
    return own_exports


def may_replace(kind: str, export: Path, stem: str) -> bool:
    """Tell whether an export of that kind can go to this existing path without replacing another program's model."""
    if kind == "onnx":
        return export.is_file() and _is_own_onnx(export)
    if kind == "torchscript":
        return export.is_file() and _is_own_torchscript(export)
    if not export.is_dir():
        return False
    has_model_files = any((export / (stem + suffix)).exists() for suffix in (".bin", ".yaml"))
    holds_a_model = has_model_files or any(export.glob("*.xml"))
    return not holds_a_model or _is_own_openvino(export / f"{stem}.xml")


def _is_own_onnx(path: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        return any(entry.key == OWN_KEY for entry in onnx.load(path, load_external_data=False).metadata_props)
    except DecodeError:
        return False


def _is_own_torchscript(path: Path) -> bool:
    """Read the archive's metadata, and run none of its code."""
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
