"""A study's folder. Each run lies under a key made from all that decides its result, so none is ever mistaken."""

from __future__ import annotations

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ioulab import __version__
from ioulab.errors import IoULabError, check_format
from ioulab.files import building, safe_name, write_json

Kind = Literal["study", "search"]
FORMAT_KEY, FORMAT_VERSION = "ioulab_study_format", 1
RECORD, RUNS, WINNER = "study.json", "runs", "winner.pt"
OUTPUTS: dict[Kind, tuple[str, ...]] = {
    "study": (RECORD, WINNER, "summary.csv", "runs.csv", "table.md", "table.tex", "report.html", "differences.png"),
    "search": (RECORD, "hyp_start.yaml", "hyp_evolve.yaml", "evolve.csv", "evolve.png", "evolve_progress.png"),
}


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    def read(self, kind: Kind) -> dict[str, Any]:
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
            raise IoULabError(
                f"{self.path} belongs to {'--evolve' if kind == 'study' else 'compare'}. Use another folder."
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
