"""Making the folder that a command saves to, where no file is replaced or removed unless IoULab wrote it."""

import contextlib
import glob
import itertools
import json
import logging
import os
import re
import shutil
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from ioulab.errors import IoULabError

log = logging.getLogger(__name__)
RUN_MARK = ".ioulab"  # so that a run's plots are never taken for part of a dataset around it
LEDGER = ".ioulab-files"
LABELS_BACKUP = "labels_backup"
RESERVED = "reserved"  # a glob pattern, all of whose matches are IoULab's
UNCHECKED = "unchecked"  # a file of IoULab's that has no checksum, such as one that was never finished


def make_run_folder(project: Path, name: str, exist_ok: bool, outputs: Sequence[str] = ()) -> Path:
    """Make and return `project/name`, or `name2`, `name3`... Making a folder claims it, so two runs never share one.

    `outputs` are the names or glob patterns, relative to the folder, of all that the command may write or remove. If
    one matches a file that IoULab did not write, this raises and changes nothing.
    """
    for number in itertools.count(1):
        folder = project / (name if number == 1 else f"{name}{number}")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            (folder / LEDGER).touch()
            (folder / RUN_MARK).touch()
            break
        if exist_ok and folder.is_dir():
            break
    if outputs:
        Ledger(folder).reserve(outputs)
    return folder


def written_by_ioulab(folder: Path, names: Iterable[str]) -> list[str]:
    """Return those of the folder's files that are IoULab's results. A folder with no ledger is left unchanged."""
    if (folder / LEDGER).exists():
        return list(filter(Ledger(folder).is_replaceable, names))
    return list(names) if (folder / RUN_MARK).exists() else []


def is_numbered_folder(folder: Path, name: str) -> bool:
    """Tell whether `make_run_folder` could have made the folder for that name."""
    return bool(re.fullmatch(re.escape(name) + r"\d*", folder.name))


class Ledger:
    """Keeps a hidden list of the files that IoULab wrote in a folder, by relative names with forward slashes.

    A command's fixed names are reserved once. Files that are named after the user's, or that a person may correct, are
    listed one by one with a checksum. Such a file counts as the user's as soon as its checksum changes.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / LEDGER
        self._states: dict[str, str] = {}  # a checksum, RESERVED or UNCHECKED
        self._lock = threading.Lock()
        if self._file.exists():
            self._read()
        elif (folder / RUN_MARK).exists():
            self._adopt()
        self._patterns = [name for name, state in self._states.items() if state == RESERVED]

    def check(self, names: Iterable[str]) -> None:
        """Raise if writing or removing any of these would lose a file of the user's."""
        foreign = sorted({name for name in names if not self.is_replaceable(name)})
        if foreign:
            others = f" and {len(foreign) - 1:,} more" if len(foreign) > 1 else ""
            raise IoULabError(
                f"the results would overwrite {self.folder / foreign[0]}{others}, which IoULab did not write or which "
                "someone has changed since. Choose another --name, or leave --exist-ok out."
            )

    def reserve(self, patterns: Sequence[str]) -> None:
        """Check the files that match these glob patterns now. Whatever matches them later counts as IoULab's."""
        self.check(name for pattern in patterns for name in self.matching(pattern))
        new_patterns = [pattern for pattern in patterns if pattern not in self._patterns]
        self._record(dict.fromkeys(new_patterns, RESERVED))
        self._patterns += new_patterns

    def matching(self, pattern: str) -> list[str]:
        """List the names in the folder that match a glob pattern, whoever wrote them."""
        names = glob.glob(pattern, root_dir=self.folder, recursive=True)  # noqa: PTH207, for speed
        return [name.replace(os.sep, "/") for name in names]

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield the path to write, in a folder that exists, and list the file as IoULab's. This is thread-safe."""
        self.check([name])
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self._record({name: UNCHECKED})  # first, so that what a killed run leaves can be replaced
        with naming(path):
            yield path
        self._record({name: _checksum(path)})

    def remove(self, name: str) -> None:
        """Remove an earlier run's file, if there is one."""
        self.check([name])
        (self.folder / name).unlink(missing_ok=True)

    def is_replaceable(self, name: str) -> bool:
        """Tell whether the file is absent, or is one that IoULab wrote and nobody has changed."""
        path = self.folder / name
        if not os.path.lexists(path) or any(fnmatchcase(name, pattern) for pattern in self._patterns):
            return True
        state = self._states.get(name)
        return state is not None and path.is_file() and (state == UNCHECKED or state == _checksum(path))

    def _read(self) -> None:
        lines = self._file.read_bytes().splitlines()
        for line in lines:
            with contextlib.suppress(ValueError, TypeError):  # a line that a full disk cut short
                self._states.update(json.loads(line))
        if len(lines) > 4 * len(self._states) + 100:  # each run adds lines for the same names
            draft = self._file.with_name(f"{LEDGER}.{os.getpid()}")
            draft.write_text(json.dumps(self._states), encoding="ascii")
            draft.replace(self._file)

    def _adopt(self) -> None:
        """Start a ledger for a run folder that has none. Any of its labels may be hand-corrected, so back them up."""
        states = dict.fromkeys(self.matching("**/*.*"), UNCHECKED)
        labels = [name for name in self.matching("**/labels/*.txt") if not name.startswith(LABELS_BACKUP)]
        for name in labels:
            backup = self.folder / LABELS_BACKUP / name.removeprefix("labels/")
            backup.parent.mkdir(parents=True, exist_ok=True)
            if not backup.exists():
                shutil.copy2(self.folder / name, backup)
            states[name] = _checksum(self.folder / name)
        if labels:
            log.info("The labels that were there are copied to %s", self.folder / LABELS_BACKUP)
        self._record(states)

    def _record(self, states: dict[str, str]) -> None:
        with self._lock, naming(self.folder), self._file.open("a", encoding="ascii") as file:
            self._states.update(states)
            file.write(f"\n{json.dumps(states)}")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the path to an OSError that names no file, such as the error of a full disk."""
    try:
        yield
    except OSError as error:
        if not error.filename:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}"
