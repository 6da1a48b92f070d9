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


def destination_of(kind: str, checkpoint: Path) -> Path:
    """Return the export's path, or raise if something that is not ours is there."""
    destination = checkpoint.with_name(checkpoint.stem + EXPORT_ENDINGS[kind])
    if destination.exists() and not may_replace(kind, destination, checkpoint.stem):
        raise IoULabError(
            f"{destination} is in the way. IoULab did not write it, so it is not replaced. Move or rename it."
        )
    return destination


@contextlib.contextmanager
def scratch_beside(checkpoint: Path) -> Iterator[Path]:
    """Give an empty hidden folder for drafts, after removing any that a killed export left."""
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
    """Remove the scratch folders that are not locked. The system frees a lock however its process ends."""
    for drafts in folder.glob(f"{SCRATCH_PREFIX}*{DRAFT_SUFFIX}/{DRAFTS}"):
        try:
            with FileLock(drafts.parent / LOCK, blocking=False):
                pass
        except (Timeout, OSError):  # that export is still running, or is another user's
            continue
        shutil.rmtree(drafts.parent, ignore_errors=True)


def move_draft(draft: Path, destination: Path) -> None:
    """Move a draft to its destination. A folder moves file by file, so the user's other files there stay."""
    if not draft.is_dir():
        move_into_place(draft, destination)
        return
    destination.mkdir(exist_ok=True)
    # The .xml goes first: it marks the folder as ours, should this be cut short.
    for file in sorted(draft.iterdir(), key=lambda file: file.suffix != ".xml"):
        move_into_place(file, destination / file.name)
