"""Command-line flags, generated from a job's options."""

import argparse
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from ioulab.errors import IoULabError, SettingError, suggestion
from ioulab.schema import Entry, S, Settings, as_given, own_first


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise IoULabError(f"{message}. See {self.prog} --help.")


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def flags_for(options: Settings) -> list[str]:
    """The shortest arguments that `parse_flags` turns into these options."""
    words, given = [], options.given()
    for key in (entry.key for entry in own_first(type(options)) if entry.key in given):
        values = given[key] if isinstance(given[key], list) else [given[key]]
        words += [flag_of(key), *(str(value) for value in values if value is not True)]
    return words


def parse_flags(options: type[S], arguments: Sequence[str], program: str, summary: str) -> S:
    parser = _Parser(program, usage="%(prog)s [flags]", description=summary)
    flags = {entry: (flag_of(entry.key), *entry.rule.aliases) for entry in own_first(options)}
    for entry, names in flags.items():
        parser.add_argument(*names, dest=entry.key, default=argparse.SUPPRESS, help=_help(entry), **_shape(entry))
        if entry.rule.positional:
            parser.add_argument(entry.key, nargs="?", default=argparse.SUPPRESS, help=f"the same as {names[0]}")
            parser.usage = f"%(prog)s {entry.key.upper()} [flags]"
    given, unknown = parser.parse_known_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        if not flag.startswith("-"):
            raise IoULabError(f"one value too many: the flag before it takes a single one. See {program} --help.")
        if flag in options.REFUSED:
            raise IoULabError(f"{flag} is not supported: {options.REFUSED[flag]}.")
        known = [name for names in flags.values() for name in names]
        raise IoULabError(f"unknown flag {flag}.{suggestion(flag, known)} See {program} --help.")
    try:
        return as_given(options, vars(given))
    except SettingError as error:
        raise IoULabError(f"{flag_of(error.key)}: {error.problem}") from None


def _help(entry: Entry) -> str:
    shows_default = entry.default not in (None, ()) and entry.type is not bool
    default = " ".join(entry.default) if isinstance(entry.default, tuple) else entry.default
    return entry.rule.help + (f" [{default}]" if shows_default else "")


def _shape(entry: Entry) -> dict[str, Any]:
    if entry.type is bool:
        return {"action": "store_true"}
    origin, members = typing.get_origin(entry.type), typing.get_args(entry.type)
    item = members[0] if origin is tuple else entry.type
    metavar = "|".join(entry.choices) or {int: "N", float: "X", str: "TEXT"}.get(item, "PATH")
    if entry.rule.bare is not None:
        return {"metavar": metavar, "nargs": "?", "const": entry.rule.bare}
    return {"metavar": metavar, "nargs": "+" if origin is tuple else None}
