"""Frozen, typed settings that check themselves on creation. Values may arrive as text, from a flag or a yaml file."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import os
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from ioulab.errors import IoULabError, SettingError, suggestion

SettingsT = TypeVar("SettingsT", bound="Settings")
TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Rule:
    """Says what a setting means, and what it accepts beyond its type."""

    help: str
    least: float = -math.inf  # `least` and `most` include the bound; `above` and `below` exclude it
    most: float = math.inf
    above: float = -math.inf
    below: float = math.inf
    parse: Callable[[Any], Any] | None = None  # replaces conversion by type
    aliases: tuple[str, ...] = ()  # other flags for it
    bare: str | None = None  # what its flag means with no value
    adds_up: bool = False  # its flag may be given again, for more values
    positional: bool = False  # may be given with no flag
    choices: tuple[str, ...] = ()  # for text whose choices come from a table, and so cannot be a Literal
    per_command: bool = False  # belongs to one command or one machine, so a study does not save it for --resume


class SettingEntry(NamedTuple):
    """Describes one field of a `Settings` class."""

    key: str
    type: Any  # without its `| None`
    optional: bool
    default: Any
    rule: Rule

    @property
    def choices(self) -> tuple[str, ...]:
        """Return the values that the setting may have, or nothing if it is not a choice."""
        return typing.get_args(self.type) if typing.get_origin(self.type) is Literal else self.rule.choices


def setting(default: Any, help: str, **rule: Any) -> Any:
    """Declare a field of a `Settings` class. The keywords are the fields of `Rule`."""
    return dataclasses.field(default=default, metadata={"rule": Rule(help, **rule)})


@dataclass(frozen=True)
class Settings:
    """Converts and checks each of its fields on creation. Every class of options or hyp keys derives from it."""

    REFUSED: ClassVar[dict[str, str]] = {}  # YOLOv5's flags that have no place here, with what to do instead
    _named: ClassVar[frozenset[str]] = frozenset()  # `as_given` sets it on an instance

    def __post_init__(self) -> None:
        for entry in entries(type(self)):
            object.__setattr__(self, entry.key, _checked(entry, getattr(self, entry.key)))

    def given(self) -> dict[str, Any]:
        """Return the plain values that the user named, and any others that are not the defaults."""
        changed = {entry.key for entry in entries(type(self)) if getattr(self, entry.key) != entry.default}
        named = {key for key in self._named if getattr(self, key)}
        return {key: value for key, value in self.to_dict().items() if key in changed | named}

    def to_dict(self) -> dict[str, Any]:
        """Return the values as yaml files and checkpoints hold them."""
        return {entry.key: _plain(getattr(self, entry.key)) for entry in entries(type(self))}


def entries(settings: type[Settings]) -> tuple[SettingEntry, ...]:
    """Return the description of each field of the class."""
    return _entries(typing.cast(type, settings))


@functools.cache
def _entries(settings: type) -> tuple[SettingEntry, ...]:
    hints = typing.get_type_hints(settings)
    found = []
    for field in dataclasses.fields(settings):
        hint = hints[field.name]
        optional = typing.get_origin(hint) in (types.UnionType, typing.Union)
        value_type = typing.get_args(hint)[0] if optional else hint
        found.append(SettingEntry(field.name, value_type, optional, field.default, field.metadata["rule"]))
    return tuple(found)


def own_first(settings: type[Settings]) -> list[SettingEntry]:
    """Return the entries in the order in which to show them: the class's own, and then those that it inherits."""
    keys = [key for base in settings.__mro__ for key in inspect.get_annotations(base)]
    return sorted(entries(settings), key=lambda entry: keys.index(entry.key))


def as_given(settings: type[SettingsT], values: Mapping[str, Any]) -> SettingsT:
    """Build settings that remember which keys the user named, so that `--name exp` differs from no `--name`."""
    built = settings(**values)
    object.__setattr__(built, "_named", frozenset(values))
    return built


def from_keywords(settings: type[SettingsT], keywords: Mapping[str, Any]) -> SettingsT:
    """Build settings from the keywords of a Python call. A flag's aliases work too, such as `img` for `imgsz`."""
    key_of = keys_by_word(settings)
    unknown = [word for word in keywords if word not in key_of]
    if unknown:
        raise SettingError(unknown[0], f"unknown option.{suggestion(unknown[0], key_of)}")
    return as_given(settings, {key_of[word]: value for word, value in keywords.items() if value is not None})


def keys_by_word(settings: type[Settings]) -> dict[str, str]:
    """Return the key that each keyword stands for: the keys themselves, and their flags' aliases."""
    return {
        name.lstrip("-").replace("-", "_"): entry.key
        for entry in entries(settings)
        for name in (entry.key, *entry.rule.aliases)
    }


def pick(settings: type[SettingsT], values: Mapping[str, Any]) -> SettingsT:
    """Build `settings` from the values that are its fields, and ignore the others."""
    return settings(**{entry.key: values[entry.key] for entry in entries(settings) if entry.key in values})


def _checked(entry: SettingEntry, value: Any) -> Any:
    if value is None:
        if entry.optional:
            return None
        raise SettingError(entry.key, f"needs a value ({entry.rule.help}).")
    try:
        return entry.rule.parse(value) if entry.rule.parse else convert(value, entry.type, entry.rule)
    except IoULabError as error:
        raise SettingError(entry.key, str(error)) from None


def convert(value: Any, value_type: Any, rule: Rule) -> Any:
    """Convert a value to the type, and check it against the rule's choices and bounds."""
    if typing.get_origin(value_type) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(convert(item, typing.get_args(value_type)[0], rule) for item in items)
    choices = typing.get_args(value_type) if typing.get_origin(value_type) is Literal else rule.choices
    if choices:
        return _choice(value, {str(choice): choice for choice in choices})
    if value_type is bool:
        return _choice(value, TRUTH, shown="true or false")
    if value_type in (int, float):
        return _number(value, value_type, rule)
    if not isinstance(value, str | int | os.PathLike):
        raise IoULabError(f"expected one piece of text, not {value!r}.")
    return Path(str(value)).expanduser() if value_type is Path else str(value)


def _choice(value: Any, choices: dict[str, Any], shown: str = "") -> Any:
    for name, choice in choices.items():
        if str(value).strip().lower() == name.lower():
            return choice
    raise IoULabError(f"{value!r} is not known. Use {shown or 'one of ' + ', '.join(choices)}.")


def _number(value: Any, value_type: type, rule: Rule) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number) or (value_type is int and not number.is_integer()):
        expected = "a whole number" if value_type is int else "a number such as 0.5"
        raise IoULabError(f"expected {expected}, not {value!r}.")
    if not (rule.least <= number <= rule.most and rule.above < number < rule.below):
        bounds = {"at least": rule.least, "above": rule.above, "at most": rule.most, "below": rule.below}
        wanted = " and ".join(f"{word} {bound:.10g}" for word, bound in bounds.items() if math.isfinite(bound))
        raise IoULabError(f"must be {wanted}, not {value}.")
    return int(number) if value_type is int else number


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value
