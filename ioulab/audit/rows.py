"""A suspect as a reviewer needs it, with its files and class names, and suspects.csv."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ioulab.audit.suspects import Suspect
from ioulab.datasets.records import Record
from ioulab.system.tables import csv_text, spreadsheet_text
from ioulab.utils.boxes import Floats

CORNERS = ("x1", "y1", "x2", "y2")
HEADER = (
    *("image", "split", "label_file", "line", "entry", "kind", "score"),
    *("label_class", *(f"label_{corner}" for corner in CORNERS)),
    *("model_class", *(f"model_{corner}" for corner in CORNERS), "confidence"),
)


@dataclass(frozen=True)
class Row:
    """This is a suspect with its image, the place of its label in the label file, and the names of its classes."""

    suspect: Suspect
    record: Record
    split: str
    label_file: Path | None  # None if the image has none
    place: str  # such as 'line 3' or 'object 2'; empty for a missing label
    label_class: str  # empty for a missing label
    model_class: str  # empty if the model sees nothing

    @classmethod
    def of(
        cls, suspect: Suspect, record: Record, split: str, names: Sequence[str], model_names: Sequence[str]
    ) -> "Row":
        """Return the row of a suspect in that record, which must have its `source`."""
        assert record.source
        label_file, locations = record.source
        label = suspect.label
        return cls(
            suspect,
            record,
            split,
            label_file,
            place="" if label is None else locations[label].removeprefix(f"{label_file}, "),
            label_class="" if label is None else names[record.classes[label]],
            model_class=model_names[suspect.found.class_id] if suspect.found else "",
        )

    @property
    def label_box(self) -> Floats | None:
        """Return the label's box, unless the label is missing."""
        return None if self.suspect.label is None else self.record.boxes[self.suspect.label]

    @property
    def model_box(self) -> Floats | None:
        """Return the model's box, unless it sees nothing."""
        return self.suspect.found.box if self.suspect.found else None


def suspects_csv(rows: Sequence[Row]) -> str:
    """Return the text of suspects.csv."""
    return csv_text([HEADER, *map(_cells, rows)])


def _cells(row: Row) -> list[str]:
    suspect = row.suspect
    line = re.fullmatch(r"line (\d+)", row.place)
    line_and_entry = (line[1], "") if line else ("", row.place)
    texts = (str(row.record.path), row.split, str(row.label_file or ""), *line_and_entry, suspect.kind)
    return [
        *map(spreadsheet_text, texts),
        f"{suspect.score:.4g}",
        spreadsheet_text(row.label_class),
        *_box_cells(row.label_box),
        spreadsheet_text(row.model_class),
        *_box_cells(row.model_box),
        f"{suspect.found.confidence:.3f}" if suspect.found else "",
    ]


def _box_cells(box: Floats | None) -> list[str]:
    return [""] * len(CORNERS) if box is None else [f"{corner:.1f}" for corner in box]
