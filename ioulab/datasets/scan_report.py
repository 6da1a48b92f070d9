"""What reading a dataset found: faults that stop a run, and repairs that are reported."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ioulab.errors import IoULabError
from ioulab.system.tables import counted, printable

log = logging.getLogger(__name__)
LOCATIONS_SHOWN = 3


class ScanReport:
    """This collects faults and repairs, so that one scan can report all of them.

    With `keeps_sources`, each record also says where its labels are written. Such a scan takes no cache or fast path.
    """

    def __init__(self, keeps_sources: bool = False) -> None:
        self.keeps_sources = keeps_sources
        self.faults: defaultdict[Path, list[str]] = defaultdict(list)  # the messages, by image
        self.repairs: defaultdict[str, list[str]] = defaultdict(list)  # the locations, by what was done

    def note(self, repair: str, location: object) -> None:
        """Record that a repair was made at a location, such as a file or one of its lines."""
        self.repairs[repair].append(str(location))

    def add(self, faults: Mapping[Path, list[str]], repairs: Mapping[str, list[str]]) -> None:
        """Add the faults and repairs of another scan."""
        for image, messages in faults.items():
            self.faults[image] += messages
        for repair, locations in repairs.items():
            self.repairs[repair] += locations

    def take_from(self, other: "ScanReport") -> None:
        """Move the faults and repairs of another scan into this one, so that they are reported only once."""
        self.add(other.faults, other.repairs)
        other.faults.clear()
        other.repairs.clear()

    @contextmanager
    def catching(self, image: Path) -> Iterator[None]:
        """Turn an error in the block into a fault of that image, so that reading goes on after the block."""
        try:
            yield
        except IoULabError as fault:
            self.faults[image].append(str(fault))

    def all_faults(self) -> list[str]:
        """Return each fault's message once."""
        return list(dict.fromkeys(message for messages in self.faults.values() for message in messages))

    def stop_at_faults(self) -> None:
        """Raise the first fault, if there is one."""
        faults = self.all_faults()
        if not faults:
            return
        advice = "--skip-bad leaves faulty images out."
        if len(faults) > 1:
            advice = f"`ioulab check` lists {counted(len(faults) - 1, 'more fault')}, and {advice}"
        raise IoULabError(f"{faults[0]} ({advice})")

    def summary(self) -> tuple[str, ...]:
        """Return a sentence for each kind of repair, with its count. It names no path, as a report may be shared."""
        return tuple(f"{repair} ({counted(len(locations), 'case')})." for repair, locations in self.repairs.items())

    def log_repairs(self, limit: int | None = LOCATIONS_SHOWN) -> None:
        """Log a warning for each kind of repair, with at most `limit` of its locations."""
        for repair, locations in self.repairs.items():
            shown = locations[:limit]
            if len(shown) < len(locations):
                shown.append("...")
            log.warning("%s (%s):%s", repair, f"{len(locations):,}", indented_list(shown))


def indented_list(lines: Iterable[str]) -> str:
    """Return the lines as the end of a message, each indented on a line of its own."""
    return "".join(f"\n  {printable(line)}" for line in lines)
