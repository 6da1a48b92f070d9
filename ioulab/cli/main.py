"""Runs one command, and turns its errors into a message and an exit code."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from ioulab import __version__
from ioulab.cli.commands import COMMANDS
from ioulab.cli.flags import parse_flags
from ioulab.cli.invocation import Invocation
from ioulab.errors import IoULabError, first_line, suggestion

log = logging.getLogger("ioulab")
FAILED, INTERRUPTED = 1, 130


def main(arguments: Sequence[str] | None = None, command: str | None = None) -> int:
    """A launcher such as train.py gives its `command`; `ioulab` takes it from the arguments."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    invocation = Invocation.of_process(by_launcher=command is not None)
    _log_to_terminal()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _run(command or (arguments.pop(0) if arguments else "--help"), arguments, invocation)
    except IoULabError as error:
        log.error("%s", error)
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        log.error("%s", f"{error.filename}: {error.strerror}" if error.filename else first_line(error))
    except KeyboardInterrupt:
        log.error("interrupted.")
        return INTERRUPTED
    return FAILED


def _run(name: str, arguments: Sequence[str], invocation: Invocation) -> int:
    if name in ("-h", "--help"):
        rows = "".join(f"\n  {key:<10}{command.summary}" for key, command in COMMANDS.items())
        print(f"usage: {invocation.command('COMMAND')} [flags]\n{rows}\n\nEach command has its own --help.")
        return 0
    if name == "--version":
        print(f"ioulab {__version__}")
        return 0
    if name not in COMMANDS:
        raise IoULabError(f"unknown command '{name}'.{suggestion(name, COMMANDS)} Commands: {', '.join(COMMANDS)}.")
    command = COMMANDS[name]
    return command.run(parse_flags(command.options, arguments, invocation.command(name), command.summary), invocation)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            stream, text = sys.stdout, record.getMessage()
        else:
            stream, text = sys.stderr, f"{record.levelname.lower()}: {record.getMessage()}"
        encoding = stream.encoding or "utf-8"  # a redirected stream on Windows cannot hold every class name
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _log_to_terminal() -> None:
    log.handlers, log.propagate = [_Terminal()], False
    log.setLevel(logging.INFO)
