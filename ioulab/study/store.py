"""Where studies and searches are stored. Each has a folder, with a record of its command."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ioulab import __version__
from ioulab.config.options.training import LATEST, RunOptions
from ioulab.errors import IoULabError, check_format
from ioulab.system.files import write_json
from ioulab.system.run_folders import is_numbered_folder, make_run_folder

log = logging.getLogger(__name__)
Kind = Literal["study", "search"]
StudyRecord = dict[str, Any]  # study.json
FORMAT_KEY = "ioulab_study_format"
FORMAT_VERSION = 3
RECORD = "study.json"
RUNS = "runs"
WINNER = "winner.pt"
COSTS = "costs.json"
REPORT = "report.html"
MAIN_CHART = "differences.png"
CHARTS = "charts"
CHART_NAMES = (
    *("differences", "effects", "latency", "map", "map50", "box_loss", "pr_curves"),
    *("iou_thresholds", "iou_differences", "sizes", "classes", "errors"),
)
PICTURES = (REPORT, MAIN_CHART, *(f"{CHARTS}/{name}.{kind}" for name in CHART_NAMES for kind in ("png", "pdf")))
PAPER_TABLES = tuple(f"{name}.{kind}" for name in ("table", "table_classes") for kind in ("md", "tex", "csv"))
TEXTS = ("summary.csv", "runs.csv", "effects.csv", "methods.txt", "methods.tex", *PAPER_TABLES)
OUTPUTS: dict[Kind, tuple[str, ...]] = {
    "study": (RECORD, WINNER, COSTS, *TEXTS, *PICTURES),
    "search": (RECORD, "hyp_start.yaml", "hyp_evolve.yaml", "evolve.csv", "evolve.png", "evolve_progress.png"),
}


@dataclass(frozen=True)
class StudyFolder:
    """The folder of one study or search: its record, its runs and its report."""

    path: Path

    def read(self, kind: Kind) -> StudyRecord:
        """Read the record, which must be of that kind."""
        path = self.path / RECORD
        if not path.is_file():
            raise IoULabError(f"{self.path} has no {RECORD}. Give the folder that the study was saved to.")
        try:
            record = json.loads(path.read_bytes())
            version = int(record[FORMAT_KEY])
        except (ValueError, KeyError, TypeError):
            raise IoULabError(
                f"{path} is damaged. Give the study's first command again: its runs are reused."
            ) from None
        check_format(path, version, FORMAT_VERSION, record.get("written_by"))
        if record.get("kind") != kind:
            owner = "--evolve" if kind == "study" else "compare"
            raise IoULabError(f"{self.path} belongs to {owner}. Use another folder.")
        return dict(record)

    def write(self, record: StudyRecord) -> None:
        """Write the record in this release's format."""
        write_json(self.path / RECORD, {FORMAT_KEY: FORMAT_VERSION, "written_by": __version__} | record)


@dataclass(frozen=True)
class StudyStore:
    """The folders that a command may use: those of its --name in its --project, or the one that --resume names."""

    kind: Kind
    project: Path
    name: str
    exist_ok: bool
    resumed: StudyFolder | None = None

    @classmethod
    def open(cls, kind: Kind, options: RunOptions, project: Path, resume: str | None) -> StudyStore:
        """Find the folders from the command's options."""
        asked = project / options.name  # a name may hold folders of its own
        store = cls(kind, asked.parent, asked.name, options.exist_ok)
        if resume is None:
            return store
        given = options.given()
        folder = store._latest("name" in given) if resume == LATEST else StudyFolder(Path(resume).expanduser())
        saved_name = folder.read(kind)["name"]
        has_other_name = "name" in given and asked.name not in (saved_name, folder.path.name)
        has_other_project = "project" in given and asked.parent.resolve() != folder.path.parent.resolve()
        if has_other_name or has_other_project:
            raise IoULabError(
                f"--resume goes on in {folder.path}. Leave --name and --project out, or move that folder."
            )
        name = saved_name if is_numbered_folder(folder.path, saved_name) else folder.path.name  # it may be renamed
        return cls(kind, folder.path.parent, name, options.exist_ok, folder)

    @property
    def names_one_folder(self) -> bool:
        """Tell whether the user chose the very folder, with --resume or --exist-ok."""
        return self.resumed is not None or self.exist_ok

    def own_folders(self) -> list[tuple[StudyFolder, StudyRecord]]:
        """Return the earlier folders that this command could extend, with their records, the newest first."""
        if not self.names_one_folder:
            return [(folder, record) for folder, record in self.earlier() if self._has_our_name(folder, record)]
        folder = self.resumed or StudyFolder(self.project / self.name)
        return [(folder, folder.read(self.kind))] if (folder.path / RECORD).exists() else []

    def new_folder(self) -> StudyFolder:
        """Make a folder of this name, or with a number after it."""
        if self.resumed:
            log.info("The settings, data or code differ from those in %s, which stays as it is.", self.resumed.path)
        return StudyFolder(make_run_folder(self.project, self.name, self.exist_ok, OUTPUTS[self.kind]))

    def _latest(self, by_name: bool) -> StudyFolder:
        for folder, record in self.earlier():
            if not by_name or self._has_our_name(folder, record):
                log.info("Continuing the latest %s, %s", self.kind, folder.path)
                return folder
        raise IoULabError(f"{self.project} holds nothing to resume. Name a folder, or leave --resume out.")

    def earlier(self) -> Iterator[tuple[StudyFolder, StudyRecord]]:
        """Yield the project's folders of this kind that can be read, the newest first."""
        for path in sorted(self.project.glob(f"*/{RECORD}"), key=lambda path: -path.stat().st_mtime_ns):
            folder = StudyFolder(path.parent)
            with contextlib.suppress(IoULabError):
                yield folder, folder.read(self.kind)

    def _has_our_name(self, folder: StudyFolder, record: StudyRecord) -> bool:
        if folder.path.name == self.name:
            return True
        return record["name"] == self.name and is_numbered_folder(folder.path, self.name)
