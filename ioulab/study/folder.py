"""A study's folder. Each run lies under a key made from all that decides its result, so none is ever mistaken."""

from __future__ import annotations

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ioulab import __version__
from ioulab.errors import IoULabError
from ioulab.files import building, safe_name, write_json
from ioulab.options.training import LATEST

log = logging.getLogger(__name__)
FORMAT_KEY, FORMAT_VERSION = "ioulab_study_format", 1
RECORD, RUNS, WINNER = "study.json", "runs", "winner.pt"


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @classmethod
    def all_in(cls, project: Path, name: str | None = None) -> list[StudyFolder]:
        """The newest first. With a name, only `name`, `name2` and so on."""
        stem = project / (name or "*")
        pattern = re.escape(stem.name) + r"\d*" if name else ".*"
        records = [path for path in stem.parent.glob(f"*/{RECORD}") if re.fullmatch(pattern, path.parent.name)]
        return [cls(path.parent) for path in sorted(records, key=lambda path: -path.stat().st_mtime_ns)]

    @classmethod
    def named(cls, resume: str, project: Path) -> StudyFolder:
        """By the value of --resume."""
        if resume != LATEST:
            return cls(Path(resume).expanduser())
        for folder in cls.all_in(project):
            log.info("Continuing the latest one, %s", folder.path)
            return folder
        raise IoULabError(f"{project} holds nothing to resume. Name a folder, or leave --resume out.")

    @classmethod
    def readable_in(cls, project: Path, name: str | None = None) -> Iterator[tuple[StudyFolder, dict[str, Any]]]:
        for folder in cls.all_in(project, name):
            try:
                yield folder, folder.read()
            except IoULabError:
                continue

    def read(self, needed: str = FORMAT_KEY) -> dict[str, Any]:
        """A study's record has the key 'arms', and a search's 'search'."""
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
        if version > FORMAT_VERSION:
            raise IoULabError(
                f"{path} was written by IoULab {record['written_by']}, a later release. Upgrade to open it."
            )
        if needed not in record:
            raise IoULabError(
                f"{self.path} is from {'compare' if 'arms' in record else '--evolve'}. Resume it with that."
            )
        return dict(record)

    def write(self, record: dict[str, Any]) -> None:
        write_json(self.path / RECORD, {FORMAT_KEY: FORMAT_VERSION, "written_by": __version__} | record)

    def run_folder(self, key: str, label: str) -> Path:
        """The run of that key: this study's, a copy of a finished one from a study beside it, or else a new one."""
        for own in self.path.glob(f"{RUNS}/*-{key}"):
            return own
        folder = self.path / RUNS / f"{safe_name(label)}-{key}"
        for score in self.path.parent.glob(f"*/{RUNS}/*-{key}/score-*.json"):
            with building(folder) as draft:
                shutil.copytree(score.parent, draft, dirs_exist_ok=True)
            break
        return folder
