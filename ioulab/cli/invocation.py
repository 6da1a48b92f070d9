"""Spelling a command the way the user started this one, so that it can be pasted."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ioulab.system.shell import as_typed, shell_line

LAUNCHERS = ("train", "val", "detect", "compare", "export")  # the commands that have a script in a checkout


@dataclass(frozen=True)
class Invocation:
    """Remembers how the user started this command: as `ioulab`, `python -m ioulab` or `python train.py`."""

    prefix: tuple[str, ...]  # the words before the command's name, such as `python -m ioulab`
    arguments: tuple[str, ...]  # the command's own
    launchers: Path | None = None  # the folder of train.py, when started through one of those

    @classmethod
    def of_process(cls, arguments: Sequence[str], by_launcher: bool) -> Invocation:
        """Read the invocation of this process. `by_launcher` says that a script such as train.py started it."""
        python = as_typed(sys.orig_argv[0])
        script = Path(sys.argv[0])
        if by_launcher:
            return cls((python,), tuple(arguments), script.parent)
        prefix = (python, "-m", "ioulab") if script.name == "__main__.py" else (as_typed(sys.argv[0]),)
        return cls(prefix, tuple(arguments))

    def command(self, name: str, *arguments: object) -> str:
        """Return a command line in the same style, quoted for this system's shell."""
        if self.launchers is None:
            return shell_line([*self.prefix, name, *arguments])
        if name in LAUNCHERS:
            return shell_line([*self.prefix, self.launchers / f"{name}.py", *arguments])
        return shell_line([*self.prefix, "-m", "ioulab", name, *arguments])
