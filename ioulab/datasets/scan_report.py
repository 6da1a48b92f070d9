"""What reading a dataset found: faults that stop a run, and repairs that are reported."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ioulab.errors import IoULabError
from ioulab.system.tables import counted, printable

log = logging.getLogger(__name__)
PLACES_SHOWN = 3


class ScanReport:
    def __init__(self) -> None:
        self.faults: defaultdict[Path, list[str]] = defaultdict(list)  # by the image that they spoil
        self.repairs: defaultdict[str, list[str]] = defaultdict(list)  # what was done, to where

    def note(self, repair: str, place: object) -> None:
        self.repairs[repair].append(str(place))

    def add(self, faults: Mapping[Path, list[str]], repairs: Mapping[str, list[str]]) -> None:
        for image, of_image in faults.items():
            self.faults[image] += of_image
        for repair, places in repairs.items():
            self.repairs[repair] += places

    @contextmanager
    def catching(self, image: Path) -> Iterator[None]:
        """An error in the block becomes a fault of that image, and reading goes on."""
        try:
            yield
        except IoULabError as fault:
            self.faults[image].append(str(fault))

    def all_faults(self) -> list[str]:
        return list(dict.fromkeys(fault for faults in self.faults.values() for fault in faults))

    def stop_at_faults(self) -> None:
        if faults := self.all_faults():
            others = f"`ioulab check` lists {counted(len(faults) - 1, 'more fault')}, and " if faults[1:] else ""
            raise IoULabError(f"{faults[0]} ({others}--skip-bad leaves faulty images out.)")

    def log_repairs(self, limit: int | None = PLACES_SHOWN) -> None:
        for repair, places in self.repairs.items():
            shown = [*places[:limit], *(["..."] if limit and len(places) > limit else [])]
            log.warning("%s (%s):%s", repair, f"{len(places):,}", "".join(f"\n  {printable(one)}" for one in shown))
