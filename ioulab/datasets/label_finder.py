"""Finding the label file that goes with an image, in the formats that have one per image.

Paths are plain strings here, because a Path for each label would take longer to make than the file takes to read.
"""

import functools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from ioulab.datasets.paths import UPLOAD_PREFIX, names_in, plain_stem, prefix_of
from ioulab.datasets.scan_report import ScanReport
from ioulab.imaging.images import is_image_name

IMAGE_FOLDER = re.compile(r"(?i)(?P<prefix>.*[_ -])?(?:(?:jpeg)?images?|imgs?)")  # images, JPEGImages, train_images
CLASS_LISTS = ("classes.txt", "_classes.txt", "obj.names", "classes.names", "_darknet.labels", "labels.txt")
LabelsByStem = dict[str, str]
LabelFiles = Sequence[str | None]  # each image's label file, if it has one


class LabelFinder:
    """This finds label files: in a label folder, which often mirrors `images`, or beside the images."""

    def __init__(self, folder_names: Mapping[str, tuple[str, ...]]) -> None:
        self.folder_names = folder_names  # by the labels' suffix
        # Thousands of image folders may share one parent, or one folder of labels.
        self._names_in = functools.cache(names_in)
        self._names_by_lower_case = functools.cache(self._lower_case_names)
        self._labels_in = functools.cache(self._list_labels)
        self._respelt_in = functools.cache(self._list_respelt)
        self._folders_for = functools.cache(self._find_folders)
        self._labels_for = functools.cache(self._find_labels)
        self._image_stems = functools.cache(self._list_image_stems)
        self._respelt: set[str] = set()  # the labels that were matched to an image of another name

    def find(self, images: Sequence[Path]) -> dict[str, LabelFiles]:
        """Return each image's label file, for every suffix that any of the images has a file with."""
        by_folder = _stems_by_folder(images)
        found: dict[str, LabelFiles] = {}
        for suffix in self.folder_names:
            if any(any(self._labels_for(folder, suffix)) for folder, _ in by_folder):
                found[suffix] = [label for folder, stems in by_folder for label in self._labels(folder, stems, suffix)]
        return {suffix: labels for suffix, labels in found.items() if any(labels)}

    def expected(self, image: Path, suffix: str) -> Path:
        """Return the likeliest path of the image's label file, to show in an error."""
        return self._label_folders(image.parent, suffix)[0] / (image.stem + suffix)

    def note_strays(self, images: Sequence[Path], files: LabelFiles, suffix: str, scan_report: ScanReport) -> None:
        """Report each label file that has no image, or several. Otherwise a renamed image would go unnoticed.

        `files` are the labels that `find` gave for those images.
        """
        folders = {str(image).rpartition(os.sep)[0] or os.sep for image in images}
        possible = set(self._possible_labels(folders, suffix))
        if len(possible) == len(files) and possible == set(files) and not self._respelt:
            return  # each label has one image, as is usual
        image_counts: Counter[str | None] = Counter()
        for folder in folders:
            stems = [name.rpartition(".")[0] for name in self._names_in(Path(folder)) if is_image_name(name)]
            image_counts.update(self._labels(folder, stems, suffix))
        strays = {label for label in possible if image_counts[label] != 1}
        for label in sorted(strays):
            if image_counts[label]:
                scan_report.note("Label files serve several images of one name", label)
            elif not Path(label).name.lower().startswith("readme"):
                scan_report.note("Label files with no image of their name in the split were left out", label)
        for label in sorted(self._respelt & image_counts.keys()):
            scan_report.note("Label files were matched to images whose names are written differently", label)

    def _labels(self, image_folder: str, stems: Sequence[str], suffix: str) -> LabelFiles:
        """Return the label file of each of those images in one folder."""
        in_label_folder, beside_images = self._labels_for(image_folder, suffix)
        return [
            in_label_folder.get(stem) or beside_images.get(stem) or self._respelt_label(image_folder, stem, suffix)
            for stem in stems
        ]

    def _respelt_label(self, image_folder: str, stem: str, suffix: str) -> str | None:
        """Return the only label file whose name is the image's as a tool rewrote it, unless it is another image's."""
        for folder in self._folders_for(image_folder, suffix):
            labels = self._labels_in(folder)[suffix]
            label_stems = self._respelt_in(folder, suffix).get(plain_stem(stem), ())
            if len(label_stems) == 1 and label_stems[0] not in self._image_stems(image_folder):
                self._respelt.add(labels[label_stems[0]])
                return labels[label_stems[0]]
        return None

    def _possible_labels(self, image_folders: Iterable[str], suffix: str) -> Iterator[str]:
        """Yield every label file that an image of those folders could have."""
        seen = set()
        for image_folder in image_folders:
            in_label_folder, beside_images = self._labels_for(image_folder, suffix)
            if id(in_label_folder) not in seen:  # image folders that share a label folder share one cached dict
                seen.add(id(in_label_folder))
                yield from in_label_folder.values()
            yield from (label for stem, label in beside_images.items() if stem not in in_label_folder)

    def _find_labels(self, image_folder: str, suffix: str) -> tuple[LabelsByStem, LabelsByStem]:
        """Return the labels in the label folder, and the labels beside the images."""
        label_folder, own_folder = self._folders_for(image_folder, suffix)
        return self._labels_in(label_folder)[suffix], self._labels_in(own_folder)[suffix]

    def _find_folders(self, image_folder: str, suffix: str) -> tuple[Path, Path]:
        """Return the first label folder that has labels, or else the image folder, and then the image folder."""
        folder = Path(image_folder)
        with_labels = (each for each in self._label_folders(folder, suffix) if self._labels_in(each)[suffix])
        return next(with_labels, folder), folder

    def _label_folders(self, image_folder: Path, suffix: str) -> list[Path]:
        """Return where the labels of that folder's images may be, the likeliest first."""
        subfolders = self._child_folders(image_folder, self.folder_names[suffix])
        for ancestor in (image_folder, *image_folder.parents):
            if match := IMAGE_FOLDER.fullmatch(ancestor.name):
                prefix = (match["prefix"] or "").lower()
                names = [prefix + name for name in self.folder_names[suffix]]
                first, *others = self._child_folders(ancestor.parent, names) or [ancestor.parent / names[0]]
                below = image_folder.relative_to(ancestor)
                return [first / below, *subfolders, first / "xmls", first, *(other / below for other in others)]
        return subfolders or [image_folder]

    def _child_folders(self, folder: Path, names: Sequence[str]) -> list[Path]:
        """Return the subfolders with those lower-case names. Their own names may be in any case."""
        own_names = self._names_by_lower_case(folder)
        return [folder / own_names[name] for name in names if name in own_names and (folder / own_names[name]).is_dir()]

    def _lower_case_names(self, folder: Path) -> dict[str, str]:
        names = sorted(name for name in self._names_in(folder) if name[-4:-3] != ".")  # that would be a file
        return {name.lower(): name for name in names}

    def _list_labels(self, folder: Path) -> dict[str, LabelsByStem]:
        """Return the folder's label files, by suffix."""
        prefix = prefix_of(folder)
        labels: dict[str, LabelsByStem] = {suffix: {} for suffix in self.folder_names}
        for name in self._names_in(folder):
            dot = name.rfind(".")
            same_suffix = labels.get(name[dot:].lower())
            if same_suffix is not None and name[0] != "." and name not in CLASS_LISTS:
                same_suffix[name[:dot]] = prefix + name
        return labels

    def _list_respelt(self, folder: Path, suffix: str) -> dict[str, list[str]]:
        """Return the stems of the folder's label files, by the `plain_stem` of the image that they may be for."""
        stems = defaultdict(list)
        for stem in self._labels_in(folder)[suffix]:
            stems[plain_stem(stem)].append(stem)
            if prefix := UPLOAD_PREFIX.match(stem):
                stems[plain_stem(stem[prefix.end() :])].append(stem)
        return stems

    def _list_image_stems(self, image_folder: str) -> set[str]:
        return {name.rpartition(".")[0] for name in self._names_in(Path(image_folder)) if is_image_name(name)}


def _stems_by_folder(images: Iterable[Path]) -> list[tuple[str, list[str]]]:
    """Return the folder and the stems of each stretch of images that lie in one folder, in their order."""
    split_paths = [str(image).rpartition(os.sep) for image in images]
    return [
        (folder or os.sep, [name.rpartition(".")[0] for _, _, name in paths])  # the folder of '/a.jpg' is '/'
        for folder, paths in groupby(split_paths, itemgetter(0))
    ]
