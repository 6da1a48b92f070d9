"""Where exports are drafted, and where they end up. Only what IoULab wrote is ever replaced or removed."""

import contextlib
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from filelock import FileLock, Timeout

from ioulab.card import OWN_KEY
from ioulab.errors import IoULabError
from ioulab.files import DRAFT_SUFFIX, EXPORT_ENDINGS, move_into_place
from ioulab.inference.openvino_backend import METADATA
from ioulab.inference.torchscript_backend import CONFIG

SCRATCH_PREFIX = ".export-"
DRAFTS = "drafts"  # made within the scratch folder once its lock is held
LOCK = "lock"


def place_of(kind: str, checkpoint: Path) -> Path:
    """Gives the export's path, or refuses if something else is there."""
    place = checkpoint.with_name(checkpoint.stem + EXPORT_ENDINGS[kind])
    if place.exists() and not _may_replace(kind, place, checkpoint.stem):
        raise IoULabError(
            f"{place} is in the way: it is not an export that IoULab wrote, so it is not replaced. Move or rename it."
        )
    return place


def _may_replace(kind: str, place: Path, stem: str) -> bool:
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


@contextlib.contextmanager
def scratch_beside(checkpoint: Path) -> Iterator[Path]:
    """Gives an empty hidden folder, having removed any that a killed export left."""
    _remove_stale_scratch(checkpoint.parent)
    try:
        scratch = tempfile.TemporaryDirectory(DRAFT_SUFFIX, SCRATCH_PREFIX, checkpoint.parent)
    except OSError as error:
        raise IoULabError(
            f"cannot write beside {checkpoint}: {error.strerror}. Copy it to a folder of yours."
        ) from None
    with scratch, FileLock(Path(scratch.name, LOCK)):
        drafts = Path(scratch.name, DRAFTS)
        drafts.mkdir()
        yield drafts


def _remove_stale_scratch(folder: Path) -> None:
    """The system lets go of a lock when its process ends, however it ends."""
    for drafts in folder.glob(f"{SCRATCH_PREFIX}*{DRAFT_SUFFIX}/{DRAFTS}"):
        try:
            with FileLock(drafts.parent / LOCK, blocking=False):
                pass
        except (Timeout, OSError):  # that export is still running, or is another user's
            continue
        shutil.rmtree(drafts.parent, ignore_errors=True)


def put_in_place(draft: Path, place: Path) -> None:
    """Moves a folder file by file, so that whatever else its user keeps there stays."""
    if not draft.is_dir():
        move_into_place(draft, place)
        return
    place.mkdir(exist_ok=True)
    # The .xml goes first: it marks the folder as ours, should this be cut short.
    for file in sorted(draft.iterdir(), key=lambda file: file.suffix != ".xml"):
        move_into_place(file, place / file.name)
