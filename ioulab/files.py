"""Finding bundled files, making run folders, and writing without ever leaving half a file."""

import contextlib
import itertools
import json
import logging
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import platformdirs

import ioulab.data
from ioulab.errors import IoULabError, suggestion

log = logging.getLogger(__name__)
TRAINING_RUNS = Path("runs/train")
EXPORT_ENDINGS = {  # after the checkpoint's stem
    "torchscript": ".torchscript",
    "onnx": ".onnx",
    "openvino": "_openvino_model",
    "int8": "_int8_openvino_model",
}
DRAFT_SUFFIX = ".part"
RUN_MARK = ".ioulab"  # so that a run's pictures are never taken for part of a dataset around it
_DATA = Path(ioulab.data.__path__[0])
BUNDLED = {"hyp": _DATA / "hyps", "model": _DATA.parent / "models", "dataset": _DATA}


def locate(path: Path, kind: Literal["hyp", "model", "dataset"]) -> Path:
    """The path itself, or else the bundled file of that name."""
    if path.exists():
        return path
    bundled = {file.name: file for file in sorted(BUNDLED[kind].glob("*.yaml"))}
    # `data/hyps/x.yaml` and `models/x.yaml` are how a checkout spells them; any other folder is the user's own.
    if path.name in bundled and path.parent.as_posix() in (".", "data", "data/hyps", "models", "models/hub"):
        return bundled[path.name]
    beside = [file.name for file in path.parent.glob("*.y*ml")]
    listing = f" Bundled: {', '.join(bundled)}." if bundled else ""
    raise IoULabError(f"{kind} file not found: {path}.{suggestion(path.name, [*beside, *bundled])}{listing}")


def make_run_folder(project: Path, name: str, exist_ok: bool) -> Path:
    """`project/name`, or `name2`, `name3`... Making the folder is what claims it, so two runs never share one."""
    for number in itertools.count(1):
        folder = project / (name if number == 1 else f"{name}{number}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            (folder / RUN_MARK).touch()
            break
        if exist_ok and folder.is_dir():
            break
    return folder


def is_numbered_folder(folder: Path, name: str) -> bool:
    """Whether `make_run_folder` could have made it for that name."""
    return bool(re.fullmatch(re.escape(name) + r"\d*", folder.name))


def latest_weights(name: str = "best.pt", project: Path = TRAINING_RUNS, run: str | None = None) -> Path:
    """The newest of that name among all runs, or among those named `run`."""
    found = [
        path for path in project.glob(f"*/weights/{name}") if not run or is_numbered_folder(path.parent.parent, run)
    ]
    if not found:
        raise IoULabError(f"no run in {project} has weights/{name}. Train a model first, or name a checkpoint.")
    latest = max(found, key=lambda path: path.stat().st_mtime_ns)
    log.info("Using the latest run's %s", latest)
    return latest


def export_format(path: Path) -> Literal["onnx", "openvino", "torchscript"] | None:
    """None for anything that may be a checkpoint."""
    name = path.name.lower()
    if name.endswith((".xml", EXPORT_ENDINGS["openvino"])) or any(path.glob("*.xml")):
        return "openvino"
    if name.endswith(EXPORT_ENDINGS["onnx"]):
        return "onnx"
    return "torchscript" if name.endswith(EXPORT_ENDINGS["torchscript"]) or _holds_torchscript(path) else None


def _holds_torchscript(path: Path) -> bool:
    """libtorch's users name such a file .pt, as a checkpoint is."""
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False


def cache_folder() -> Path:
    return platformdirs.user_cache_path("ioulab")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system lets go of the lock when the process ends, however it ends."""
    from filelock import FileLock, Timeout

    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise IoULabError(f"another process is training in {folder}. Stop it, or use another folder.") from None
    with held:
        yield


def write_json(path: Path, content: object, indent: int | None = 2) -> None:
    write_atomically(path, json.dumps(content, indent=indent) + "\n")


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(content.encode(errors="surrogateescape") if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only when the block ends well."""
    draft = _draft_of(path)
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def building(folder: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `folder` only when the block ends well. `folder` is absent or empty."""
    draft = _draft_of(folder)
    draft.mkdir(parents=True)
    try:
        yield draft
        if folder.is_dir():
            folder.rmdir()
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{DRAFT_SUFFIX}")


def safe_name(text: str) -> str:
    """A user's text as one file or folder name on any system."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", text[:60]) or "_"


def unique_names(names: list[str]) -> list[str]:
    """The same names, with `-2`, `-3`... after repeats. Case is ignored, as some file systems ignore it."""
    taken, seen, unique = {name.casefold() for name in names}, dict[str, int](), []
    for name in names:
        key, candidate = name.casefold(), name
        if key in seen:
            while candidate.casefold() in taken:
                seen[key] += 1
                candidate = f"{name}-{seen[key]}"
            taken.add(candidate.casefold())
        seen.setdefault(key, 1)
        unique.append(candidate)
    return unique
