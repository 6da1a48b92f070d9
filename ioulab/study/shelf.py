"""Which folder a study or a search goes into. An earlier result is added to, and never overwritten."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab.errors import IoULabError
from ioulab.options.training import LATEST, RunOptions
from ioulab.run_folders import is_numbered_folder, make_run_folder
from ioulab.study.folder import OUTPUTS, RECORD, Kind, StudyFolder

log = logging.getLogger(__name__)
Record = dict[str, Any]


@dataclass(frozen=True)
class Shelf:
    kind: Kind
    project: Path
    name: str
    exist_ok: bool
    resumed: StudyFolder | None = None

    @classmethod
    def of(cls, kind: Kind, options: RunOptions, project: Path, resume: str | None) -> Shelf:
        place, given = project / options.name, options.given()
        shelf = cls(kind, place.parent, place.name, options.exist_ok)
        if resume is None:
            return shelf
        folder = shelf._latest("name" in given) if resume == LATEST else StudyFolder(Path(resume).expanduser())
        name = folder.read(kind)["name"]
        if ("name" in given and place.name not in (name, folder.path.name)) or (
            "project" in given and place.parent.resolve() != folder.path.parent.resolve()
        ):
            raise IoULabError(
                f"--resume goes on in {folder.path}. Leave --name and --project out, or move that folder."
            )
        name = name if is_numbered_folder(folder.path, name) else folder.path.name
        return cls(kind, folder.path.parent, name, options.exist_ok, folder)

    def _latest(self, by_name: bool) -> StudyFolder:
        for folder, saved in self._earlier():
            if not by_name or self._has_our_name(folder, saved):
                log.info("Continuing the latest %s, %s", self.kind, folder.path)
                return folder
        raise IoULabError(f"{self.project} holds nothing to resume. Name a folder, or leave --resume out.")

    def _earlier(self) -> Iterator[tuple[StudyFolder, Record]]:
        """Those of this kind that can be read, the newest first."""
        for record in sorted(self.project.glob(f"*/{RECORD}"), key=lambda path: -path.stat().st_mtime_ns):
            with contextlib.suppress(IoULabError):
                yield StudyFolder(record.parent), StudyFolder(record.parent).read(self.kind)

    def _has_our_name(self, folder: StudyFolder, saved: Record) -> bool:
        if self.resumed:
            return folder.path.name == self.resumed.path.name
        return folder.path.name == self.name or (
            saved["name"] == self.name and is_numbered_folder(folder.path, self.name)
        )

    def automatic(self, kinships: Sequence[str]) -> Record:
        """What the nearest earlier one that shares a kinship settled on, so that its runs serve again."""
        related = [pair for pair in self._earlier() if set(pair[1]["kinships"]) & set(kinships)]
        related.sort(key=lambda pair: not self._has_our_name(*pair))
        return dict(related[0][1]["automatic"]) if related else {}

    def claim(self, contents: Sequence[str]) -> StudyFolder:
        """The folder of an earlier one whose `contents` are all among these, or else a new one."""
        named = self.resumed or StudyFolder(self.project / self.name)
        if self.exist_ok and (named.path / RECORD).exists():
            if named.read(self.kind)["contents"] != list(contents) and self.kind == "search":
                raise IoULabError(f"{named.path} holds a search with other settings or data. Choose another --name.")
            return named
        for folder, saved in () if self.exist_ok else self._earlier():
            if self._has_our_name(folder, saved) and set(saved["contents"]) <= set(contents):
                return self.resumed or folder
        if self.resumed:
            log.info("The settings or data differ from those in %s, which stays as it is.", self.resumed.path)
        return StudyFolder(make_run_folder(self.project, self.name, self.exist_ok, OUTPUTS[self.kind]))
