"""Spelling a command line that the user can paste."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path


def shell_line(words: Iterable[object]) -> str:
    """Return the words as one line, quoted for this system's shell."""
    texts = list(map(str, words))
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)


def as_typed(program: str) -> str:
    """Return the program's bare name if its folder is on the PATH, or else its path."""
    return Path(program).name if str(Path(program).parent) in os.get_exec_path() else program


def module_command(name: str, *arguments: object) -> str:
    """Return the line that runs one of IoULab's commands with this Python."""
    return shell_line([as_typed(sys.executable), "-m", "ioulab", name, *arguments])
