"""Prints the log: for a command on its terminal, and for a call in a notebook under its cell."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from ioulab.system.concurrency import clear_of_bars
from ioulab.system.notebook import in_notebook

log = logging.getLogger("ioulab")


class Printer(logging.Handler):
    """Prints messages to stdout, and warnings and errors to stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            stream = sys.stdout
            text = record.getMessage()
        else:
            stream = sys.stderr
            text = f"{record.levelname.lower()}: {record.getMessage()}"
        encoding = stream.encoding or "utf-8"  # a redirected stream on Windows cannot hold every class name
        with clear_of_bars():
            print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


@contextlib.contextmanager
def printed_in_notebook() -> Iterator[None]:
    """In a notebook, print the log as a command does, and put the logger's settings back afterwards."""
    if not in_notebook() or _is_logging_configured():
        yield
        return
    printer = Printer()
    level = log.level
    propagate = log.propagate
    log.addHandler(printer)
    log.setLevel(level or logging.INFO)
    log.propagate = False  # or a handler on the root logger, such as Colab's, would print each line again
    try:
        yield
    finally:
        log.removeHandler(printer)
        log.setLevel(level)
        log.propagate = propagate


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """Drop the block's messages, except errors."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def _is_logging_configured() -> bool:
    """Tell whether the user has chosen both which messages to keep and where they go."""
    has_chosen_level = log.level != logging.NOTSET or log.isEnabledFor(logging.INFO)
    return has_chosen_level and log.hasHandlers()
