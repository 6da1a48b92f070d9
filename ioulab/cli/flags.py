"""Command-line flags, generated from a job's options."""

import argparse
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from ioulab.errors import IoULabError, SettingError, suggestion
from ioulab.schema import SettingEntry, Settings, SettingsT, as_given, own_first

METAVARS = {int: "N", float: "X", str: "TEXT"}


class _Parser(argparse.ArgumentParser):
    """Raises an IoULabError where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise IoULabError(f"{message}. See {self.prog} --help.")


def flag_of(key: str) -> str:
    """Return the flag of an option: `--batch-size` for `batch_size`."""
    return "--" + key.replace("_", "-")


def flags_for(options: Settings) -> list[str]:
    """Return the shortest arguments that `parse_flags` turns into these options."""
    given = options.given()
    words = []
    for entry in own_first(type(options)):
        if entry.key not in given:
            continue
        value = given[entry.key]
        words.append(flag_of(entry.key))
        if isinstance(value, list):
            words.extend(map(str, value))
        elif value is not True:
            words.append(str(value))
    return words


def parse_flags(options: type[SettingsT], arguments: Sequence[str], program: str, summary: str) -> SettingsT:
    """Turn a command's arguments into its checked options. `program` and `summary` are for --help."""
    parser = _Parser(program, usage="%(prog)s [flags]", description=summary)
    flags = {entry: (flag_of(entry.key), *entry.rule.aliases) for entry in own_first(options)}
    for entry, names in flags.items():
        parser.add_argument(
            *names, dest=entry.key, default=argparse.SUPPRESS, help=_help(entry), **_argument_keywords(entry)
        )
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


def _help(entry: SettingEntry) -> str:
    if entry.default in (None, ()) or entry.type is bool:
        return entry.rule.help
    default = " ".join(entry.default) if isinstance(entry.default, tuple) else entry.default
    return f"{entry.rule.help}; default: {default}"


def _argument_keywords(entry: SettingEntry) -> dict[str, Any]:
    """Return the keywords that tell `add_argument` how many values the flag takes, and how to show them."""
    if entry.type is bool:
        return {"action": "store_true"}
    takes_several = typing.get_origin(entry.type) is tuple
    value_type = typing.get_args(entry.type)[0] if takes_several else entry.type
    metavar = "|".join(entry.choices) or METAVARS.get(value_type, "PATH")
    if entry.rule.bare is not None:
        return {"metavar": metavar, "nargs": "?", "const": entry.rule.bare}
    if entry.rule.adds_up:
        return {"metavar": metavar, "nargs": "+", "action": "extend"}
    return {"metavar": metavar, "nargs": "+" if takes_several else None}
