"""Finding bundled files and weights, and writing files so that no half-written one is ever left."""

import contextlib
import errno
import glob
import hashlib
import json
import logging
import os
import platform
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import platformdirs

import ioulab.data
from ioulab.errors import IoULabError, suggestion
from ioulab.system.concurrency import default_workers, prefetch, progress

log = logging.getLogger(__name__)
TRAINING_RUNS = Path("runs/train")
EXPORT_ENDINGS = {  # after the checkpoint's stem
    "torchscript": ".torchscript",
    "onnx": ".onnx",
    "openvino": "_openvino_model",
    "int8": "_int8_openvino_model",
}
DRAFT_SUFFIX = ".part"
DRAFT_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.part")
RENAME_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 0.0)  # seconds after each refusal
_DATA = Path(ioulab.data.__path__[0])
BUNDLED = {"hyp": _DATA / "hyps", "model": _DATA.parent / "models", "dataset": _DATA}


def locate(path: Path, kind: Literal["hyp", "model", "dataset"]) -> Path:
    """Return the path if it exists, or else the bundled file of that name."""
    if path.exists():
        return path
    bundled = {file.name: file for file in sorted(BUNDLED[kind].glob("*.yaml"))}
    # `data/hyps/x.yaml` and `models/x.yaml` are how a checkout spells them; any other folder is the user's own.
    if path.name in bundled and path.parent.as_posix() in (".", "data", "data/hyps", "models", "models/hub"):
        return bundled[path.name]
    beside = [file.name for file in path.parent.glob("*.y*ml")]
    listing = f" Bundled: {', '.join(bundled)}." if bundled else ""
    raise IoULabError(f"{kind} file not found: {path}.{suggestion(path.name, [*beside, *bundled])}{listing}")


def latest_weights() -> Path:
    """Return the newest best.pt among all training runs."""
    found = list(TRAINING_RUNS.glob("*/weights/best.pt"))
    if not found:
        raise IoULabError(f"no run in {TRAINING_RUNS} has weights/best.pt. Train a model first, or name a checkpoint.")
    latest = max(found, key=lambda path: path.stat().st_mtime_ns)
    log.info("Using the latest run's %s", latest)
    return latest


def export_format(path: Path) -> Literal["onnx", "openvino", "torchscript"] | None:
    """Return the format that the path's name stands for, or None for anything that may be a checkpoint."""
    name = path.name.lower()
    if name.endswith((".xml", EXPORT_ENDINGS["openvino"])) or any(path.glob("*.xml")):
        return "openvino"
    if name.endswith(EXPORT_ENDINGS["onnx"]):
        return "onnx"
    if name.endswith(EXPORT_ENDINGS["torchscript"]):
        return "torchscript"
    return None


def cache_folder() -> Path:
    """Return the folder of IoULab's caches for this user."""
    return platformdirs.user_cache_path("ioulab")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder against other processes. The system releases the lock when this process ends in any way."""
    from filelock import FileLock, Timeout

    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise IoULabError(f"another process is training in {folder}. Stop it, or use another folder.") from None
    with held:
        yield


def write_json(path: Path, content: object, indent: int | None = 2) -> None:
    """Write the content as JSON, atomically."""
    write_atomically(path, json.dumps(content, indent=indent) + "\n")


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write the file so that it has either its old content or all of the new, even after a crash."""
    if isinstance(content, str):
        content = content.encode(errors="surrogateescape")
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_unless_held_open(path: Path, content: str) -> None:
    """Write a table that is written again later. If a spreadsheet holds it open, warn and let training go on."""
    try:
        write_atomically(path, content)
    except PermissionError:
        log.warning("%s was not updated. Close the program that has it open. --resume also writes it.", path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft file to write. It replaces `path` only if the block raises no error."""
    draft = _draft_of(path)
    try:
        yield draft
        move_into_place(draft, path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


def move_into_place(draft: Path, path: Path) -> None:
    """Rename `draft` to `path`. Retry for a while, as Windows refuses this while any program reads either file."""
    for pause in RENAME_PAUSES:
        try:
            draft.replace(path)
        except PermissionError:
            time.sleep(pause)
        else:
            return
    raise PermissionError(errno.EACCES, "it cannot be replaced. Close the program that has it open", str(path))


@contextlib.contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yield a draft folder to fill. If the block raises no error, it becomes `folder`, which is absent or empty."""
    _remove_abandoned_drafts(folder)
    draft = _draft_of(folder)
    draft.mkdir(parents=True)
    try:
        yield draft
        if folder.is_dir():
            folder.rmdir()
        move_into_place(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def is_draft_file(path: Path) -> bool:
    """Tell whether `replacing` made this file."""
    return DRAFT_NAME.fullmatch(path.name) is not None and path.is_file()


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{_machine_tag()}-{os.getpid()}.{uuid.uuid4().hex[:8]}{DRAFT_SUFFIX}")


def _machine_tag() -> str:
    """Return a short tag for this machine. Machines may share a disk, and a process id is valid only on its own."""
    return f"{zlib.crc32(platform.node().encode()):08x}"


def _remove_abandoned_drafts(folder: Path) -> None:
    """Remove what a killed process of this machine left of its draft of `folder`."""
    import psutil

    prefix = f".{folder.name}.{_machine_tag()}-"
    for draft in folder.parent.glob(f"{glob.escape(prefix)}*{DRAFT_SUFFIX}"):
        process_id = draft.name.removeprefix(prefix).partition(".")[0]
        if process_id.isdecimal() and not psutil.pid_exists(int(process_id)):
            shutil.rmtree(draft, ignore_errors=True)


def safe_name(text: str) -> str:
    """Turn a user's text into a file or folder name that is valid on any system."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", text[:60]) or "_"


def unique_names(names: list[str]) -> list[str]:
    """Return the names with `-2`, `-3`... after repeats. Case is ignored, as some file systems ignore it."""
    taken = {name.casefold() for name in names}
    last_number: dict[str, int] = {}
    unique = []
    for name in names:
        key = name.casefold()
        candidate = name
        if key in last_number:
            while candidate.casefold() in taken:
                last_number[key] += 1
                candidate = f"{name}-{last_number[key]}"
            taken.add(candidate.casefold())
        last_number.setdefault(key, 1)
        unique.append(candidate)
    return unique


def files_digest(paths: Sequence[Path]) -> str:
    """Return a digest of the files' contents, in their order."""
    digests = prefetch(lambda path: hashlib.sha256(path.read_bytes()).digest(), paths, default_workers())
    return hashlib.sha256(b"".join(progress(digests, "Reading", len(paths), "file"))).hexdigest()
