"""Where exports are drafted, and where they end up. Only what IoULab wrote is ever replaced or removed."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ioulab.errors import IoULabError
from ioulab.inference.backends.own_exports import may_replace
from ioulab.system.files import DRAFT_SUFFIX, EXPORT_ENDINGS, move_into_place

SCRATCH_PREFIX = ".export-"
DRAFTS = "drafts"  # made within the scratch folder once its lock is held
LOCK = "lock"


def place_of(kind: str, checkpoint: Path) -> Path:
    """Gives the export's path, or refuses if something else is there."""
    place = checkpoint.with_name(checkpoint.stem + EXPORT_ENDINGS[kind])
    if place.exists() and not may_replace(kind, place, checkpoint.stem):
        raise IoULabError(
            f"{place} is in the way: it is not an export that IoULab wrote, so it is not replaced. Move or rename it."
        )
    return place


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
