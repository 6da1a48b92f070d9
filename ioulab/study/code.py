"""The code that trains a run: IoULab's own, torch's version, the plugins and the local modules that they import."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil
import torch

import ioulab
from ioulab import models, utils
from ioulab.errors import IoULabError
from ioulab.plugins import plugin_sources
from ioulab.system.files import write_json
from ioulab.system.tables import counted, listed
from ioulab.training.spec import RunSpec, digest_of

CODE_FILE = "code.json"
EDITS_SHOWN = 5
# No run passes through these folders. Any other file of IoULab counts, so a new one is never forgotten.
NOT_TRAINING = tuple(
    f"ioulab/{folder}/" for folder in ("audit", "cli", "diagnosis", "exporting", "search", "simulation", "study/report")
)
_FIRST_DIGESTS: dict[Path, str] = {}  # of each file, when this process first read it


def changed_input(what: object) -> IoULabError:
    """Return the error that stops a study when something that its runs read has changed."""
    return IoULabError(
        f"{what} changed while the runs went on. Undo that change, and give the same command to continue. "
        "If you keep the change, that command trains the runs which depend on it again."
    )


@dataclass(frozen=True)
class Code:
    """Holds source files as they were when a study began, by names that do not depend on where the files lie."""

    files: Mapping[str, Path]
    digests: Mapping[str, str]
    torch_version: str

    @classmethod
    def read(cls, plugins: tuple[Path, ...]) -> Code:
        """Read IoULab's own code, and that of all the plugins."""
        files = _own_files() | plugin_sources(plugins)
        digests = {name: _source_digest(path) for name, path in files.items()}
        for name, path in files.items():
            _FIRST_DIGESTS.setdefault(path, digests[name])
        return cls(files, digests, str(torch.__version__))

    def of_run(self, spec: RunSpec) -> Code:
        """Return this code without the plugins that the run does not use. Ask before training, as it reads them."""
        unused = plugin_sources(spec.plugins).keys() - plugin_sources(spec.plugins, spec.plugin_files).keys()
        names = [name for name in self.files if name not in unused]
        files = {name: self.files[name] for name in names}
        return Code(files, {name: self.digests[name] for name in names}, self.torch_version)

    @cached_property
    def digest(self) -> str:
        """Return a digest of all the code, short enough for a folder's name."""
        return digest_of(self.torch_version, self.digests)[:8]

    def check_unchanged(self) -> None:
        """Stop the study if a file has been edited since it was read."""
        if torch.__version__ != self.torch_version:
            raise changed_input("the version of torch")
        for name, path in self.files.items():
            if not path.is_file() or _source_digest(path) != self.digests[name]:
                raise changed_input(path)

    def may_differ_from_memory(self, plugins: tuple[Path, ...]) -> bool:
        """Tell whether a module was edited after this process began, as in a notebook, which keeps what it imported."""
        started = psutil.Process().create_time()
        modules = {name: path for name, path in self.files.items() if path not in plugins}  # a run loads those anew
        # A copied file keeps its time of writing, and on Windows its other time too.
        was_touched = any(max(path.stat().st_mtime, path.stat().st_ctime) > started for path in modules.values())
        return was_touched or any(self.digests[name] != _FIRST_DIGESTS[path] for name, path in modules.items())

    def write(self, folder: Path) -> None:
        """Record the code in the folder of a run or a search."""
        content = {"ioulab": ioulab.__version__, "torch": self.torch_version, "files": self.digests}
        write_json(folder / CODE_FILE, content)

    def changes_since(self, folder: Path) -> CodeChanges:
        """Return what differs between this code and the code that is recorded in that folder."""
        try:
            stored = json.loads((folder / CODE_FILE).read_bytes())
        except (OSError, ValueError):  # study format 1 did not record the code
            return CodeChanges([], [f"IoULab (from an earlier release to {ioulab.__version__})"])
        names = sorted(stored["files"].keys() | self.digests.keys())
        edits = [name for name in names if stored["files"].get(name) != self.digests.get(name)]
        upgrades = []
        if stored["ioulab"] != ioulab.__version__:
            edits = [name for name in edits if not name.startswith("ioulab/")]
            upgrades.append(f"IoULab (from {stored['ioulab']} to {ioulab.__version__})")
        if stored["torch"] != self.torch_version:
            upgrades.append(f"torch (from {stored['torch']} to {self.torch_version})")
        return CodeChanges(edits, upgrades)


@dataclass(frozen=True)
class CodeChanges:
    """Names the files that were edited, and the libraries that have another version."""

    edits: list[str]
    upgrades: list[str]

    @classmethod
    def join(cls, changes: Collection[CodeChanges]) -> CodeChanges:
        """Return all of those changes together."""
        edits = {name for change in changes for name in change.edits}
        upgrades = {name for change in changes for name in change.upgrades}
        return cls(sorted(edits), sorted(upgrades))

    def __str__(self) -> str:
        names = [*self.upgrades, *self.edits[:EDITS_SHOWN]]
        if len(self.edits) > EDITS_SHOWN:
            names.append(counted(len(self.edits) - EDITS_SHOWN, "more file"))
        return listed(names)


def _own_files() -> dict[str, Path]:
    """Return IoULab's source files by their installed names, which are the same in a checkout."""
    files = {}
    for package in (ioulab, models, utils):
        folder = Path(package.__path__[0])
        prefix = package.__name__.replace(".", "/")
        for path in folder.rglob("*.py"):
            name = f"{prefix}/{path.relative_to(folder).as_posix()}"
            is_hidden = "/." in name  # such as an editor's lock file or Jupyter's checkpoints
            if not is_hidden and not name.startswith(NOT_TRAINING):
                files[name] = path
    return files


def _source_digest(path: Path) -> str:
    """Return a digest of a source file that is the same with Windows' line endings."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]
