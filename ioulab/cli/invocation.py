"""Spelling a command the way the user started this one, so that it can be pasted."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Invocation:
    """Remembers how the user started this command: as `ioulab`, `python -m ioulab` or `python train.py`."""

    prefix: tuple[str, ...]  # the words before the command's name, such as `python -m ioulab`
    arguments: tuple[str, ...]  # the command's own
    launchers: Path | None = None  # the folder of train.py, when started through one of those

    @classmethod
    def of_process(cls, arguments: Sequence[str], by_launcher: bool) -> Invocation:
        """Read the invocation of this process. `by_launcher` says that a script such as train.py started it."""
        python = _as_typed(sys.orig_argv[0])
        script = Path(sys.argv[0])
        if by_launcher:
            return cls((python,), tuple(arguments), script.parent)
        prefix = (python, "-m", "ioulab") if script.name == "__main__.py" else (_as_typed(sys.argv[0]),)
        return cls(prefix, tuple(arguments))

    def command(self, name: str, *arguments: object) -> str:
        """Return a command line in the same style, quoted for this system's shell."""
        command = str(self.launchers / f"{name}.py") if self.launchers else name
        words = [*self.prefix, command, *map(str, arguments)]
        return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _as_typed(program: str) -> str:
    """Return the program's bare name if its folder is on the PATH, or else its path."""
    return Path(program).name if str(Path(program).parent) in os.get_exec_path() else program
