"""Unpickling a checkpoint that holds whole modules, without importing or running any code that it names.

Each class on the caller's allow-list is replaced by a stand-in that only keeps the object's attributes.
"""

import re
import threading
from pathlib import Path
from typing import Any

import torch

# What any project's checkpoints may name: torch's layers, and the values among a run's saved options.
COMMON_NAMES = re.compile(
    r"torch\.nn\.modules\.\w+\.[A-Z]\w+"
    r"|pathlib(\._local)?\.(Pure)?(Posix|Windows)?Path"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))"
    r"|argparse\.Namespace|types\.SimpleNamespace"
)
_SAFE_GLOBALS_LOCK = threading.Lock()  # torch keeps one list of safe globals for the whole process


class StandIn:
    """Stands in for a pickled object. Its class has the original's name, and `state` holds the attributes."""

    state: dict[str, Any]

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state if isinstance(state, dict) else {}


class NotAllowedError(Exception):
    """A file names classes or functions that are not on the allow-list."""

    def __init__(self, names: list[str]) -> None:
        super().__init__(names)
        self.names = names


def load_inert(path: Path, allowed: re.Pattern[str]) -> Any:
    """Return the file's content, with a stand-in for each object whose class `allowed` or `COMMON_NAMES` matches.

    If the file names anything else, `NotAllowedError` is raised before any of it is loaded.
    """
    with _SAFE_GLOBALS_LOCK:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        refused = [name for name in names if not (allowed.fullmatch(name) or COMMON_NAMES.fullmatch(name))]
        if refused:
            raise NotAllowedError(sorted(refused))
        with torch.serialization.safe_globals([(_stand_in_class(name), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True)


def stand_in(name: str, modules: dict[str, StandIn], parameters: dict[str, Any] | None = None) -> StandIn:
    """Return the stand-in that a pickled module of that class, with those parts, would have."""
    module = _stand_in_class(name)()
    module.state = {"_modules": modules, "_parameters": parameters or {}, "_buffers": {}}
    return module


def _stand_in_class(full_name: str) -> type[StandIn]:
    module, _, name = full_name.rpartition(".")
    return type(name, (StandIn,), {"__module__": module})
