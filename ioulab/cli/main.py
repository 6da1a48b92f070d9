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
from ioulab.errors import IoULabError, first_line, memory_advice, suggestion
from ioulab.system.printing import Printer
from ioulab.system.process import tune_process

log = logging.getLogger("ioulab")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)  # SIGINT too, as a script's background jobs start with it ignored


def main(arguments: Sequence[str] | None = None, command: str | None = None) -> int:
    """Run one command, and return its exit code.

    A launcher such as train.py gives `command`. Otherwise the first argument is the command.
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    name = command
    if name is None:
        name = arguments.pop(0) if arguments else "--help"
    _log_to_terminal()
    tune_process()
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, _terminate)
    try:
        _run(name, Invocation.of_process(arguments, by_launcher=command is not None))
    except IoULabError as error:
        log.error("%s", error)
    except BrokenPipeError:  # the reader, such as `head`, has what it wanted
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        log.error("%s", f"{error.filename}: {error.strerror}" if error.filename else first_line(error))
    except KeyboardInterrupt as interruption:
        log.error("interrupted.")
        received = interruption.args[0] if interruption.args else signal.SIGINT
        return 128 + int(received)  # the shell's convention
    else:
        return 0
    finally:
        # Only the interpreter's shutdown is left, where an exception would be noise.
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)
    return 1


def _terminate(signal_number: int, _frame: object) -> None:
    raise KeyboardInterrupt(signal_number)


def _run(name: str, invocation: Invocation) -> None:
    if name in ("-h", "--help"):
        rows = "".join(f"\n  {key:<10}{command.summary}" for key, command in COMMANDS.items())
        print(f"usage: {invocation.command('COMMAND')} [flags]\n{rows}\n\nEach command has its own --help.")
    elif name == "--version":
        print(f"ioulab {__version__}")
    elif command := COMMANDS.get(name):
        options = parse_flags(command.options, invocation.arguments, invocation.command(name), command.summary)
        with memory_advice(options):
            command.run(options, invocation)
    else:
        raise IoULabError(f"unknown command '{name}'.{suggestion(name, COMMANDS)} Commands: {', '.join(COMMANDS)}.")


def _log_to_terminal() -> None:
    log.handlers = [Printer()]
    log.propagate = False
    log.setLevel(logging.INFO)
