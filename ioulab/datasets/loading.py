"""From what `--data` names to a checked dataset."""

from pathlib import Path

from ioulab.datasets.description import Description, describe_yaml
from ioulab.datasets.findings import Findings
from ioulab.datasets.paths import listed_pictures, pictures_under
from ioulab.datasets.records import Dataset, Record
from ioulab.datasets.yolo import read_yolo
from ioulab.errors import IoULabError
from ioulab.files import locate
from ioulab.yaml_files import read_yaml


def load_dataset(data: Path, splits: tuple[str, ...]) -> Dataset:
    description, findings = describe_yaml(read_yaml(locate(data, "dataset").absolute()), splits), Findings()
    records = {split: _read_split(description, split, findings) for split in splits}
    findings.settle()
    for split, of_split in records.items():
        if not any(len(record.objects()[0]) for record in of_split):
            raise IoULabError(f"{data}: the {split} split has no labels: none of its images has a box.")
    return Dataset(description.source, description.names, records, tuple(range(len(description.names))))


def _read_split(description: Description, split: str, findings: Findings) -> list[Record]:
    images = []
    for source in description.splits[split]:
        found = pictures_under(source) if source.is_dir() else listed_pictures(source, description.root)
        if not found:
            raise IoULabError(f"{description.source}: {split}: no images in {source}.")
        images += found
    return read_yolo(images, len(description.names), findings)
