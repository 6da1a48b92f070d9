"""Reading the name of a box loss or of a mix, and the hyp keys that it reads. Nothing here needs torch."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ioulab.errors import IoULabError, SettingError, suggestion
from ioulab.schema import Rule, convert, entries
from ioulab.utils.iou import BOX_LOSSES, MODIFIERS, Constants

PLUS = re.compile(r"(?<!\de)\+")  # not the sign in a number such as 1e+2


def parse_mix(written: object) -> dict[str, float]:
    """Return the weight of each loss in a name, a mapping such as {ciou: 0.5, nwd: 0.5}, or '0.5*ciou + 0.5*nwd'."""
    if isinstance(written, Mapping):
        terms = list(written.items())
    else:
        terms = [_name_and_weight(term) for term in PLUS.split(str(written))]
    mix = {_known_name(name): convert(weight, float, Rule("", above=0)) for name, weight in terms}
    if not mix or len(mix) < len(terms):
        raise IoULabError("name each loss of a mix once, as in {ciou: 0.5, nwd: 0.5}.")
    return mix


def parse_box_loss(written: object) -> str:
    """Return the standard spelling of a loss or a mix, so that equal losses have equal names."""
    return " + ".join(name if weight == 1 else f"{weight}*{name}" for name, weight in parse_mix(written).items())


def parse_box_losses(written: Iterable[object]) -> list[str]:
    """Return the losses that --box-loss names. Commas may separate them too."""
    losses = []
    for word in map(str, written):
        names = [name for name in word.split(",") if name.strip()]
        try:
            losses += [parse_box_loss(name) for name in names or [""]]  # a word with no name in it is refused
        except IoULabError as error:
            raise IoULabError(f"--box-loss: {error}") from None
    return losses


def constants_of(box_loss: str) -> set[str]:
    """Return the hyp keys of the constants that a loss or a mix reads."""
    return {constant for name in parse_mix(box_loss) for constant in BOX_LOSSES[name].constants}


def constant_keys() -> list[str]:
    """Return the hyp keys of the constants of every box loss that is known now, a plugin's too."""
    built_in = [entry.key for entry in entries(Constants)]
    return list(dict.fromkeys([*built_in, *(key for spec in BOX_LOSSES.values() for key in spec.constants)]))


def set_plugin_values(constants: Constants, box_losses: Iterable[str], written: Mapping[str, Any]) -> None:
    """Give new `constants` the checked values of the keys that the plugins among those losses or mixes declare."""
    specs = [BOX_LOSSES[name] for box_loss in box_losses for name in parse_mix(box_loss)]
    losses = [spec.plugin_loss for spec in specs if spec.plugin_loss]
    defaults: dict[str, Any] = {}
    for loss in losses:
        for key, default in loss.defaults.items():
            if repr(defaults.setdefault(key, default)) != repr(default):  # 2 and 2.0 differ in their type
                raise SettingError(
                    key, f"two of the losses declare it, as {defaults[key]!r} and as {default!r}. Rename it in one."
                )
    values = {key: plugin_value(key, written.get(key, default), type(default)) for key, default in defaults.items()}
    for loss in losses:
        loss.function_for(values)  # so that values which the loss cannot take are refused before a run begins
    object.__setattr__(constants, "plugin_values", values)


def plugin_value(key: str, written: object, value_type: type) -> Any:
    """Return the value of a plugin's hyp key, converted to the type of its default."""
    if written is None:
        raise SettingError(key, "needs a value.")
    try:
        return convert(written, value_type, Rule(""))
    except IoULabError as error:
        hint = " For fractions, give the key a default such as 2.0 in the plugin." if value_type is int else ""
        raise SettingError(key, f"{error}{hint}") from None


def _name_and_weight(term: str) -> tuple[str, str]:
    weight, _, name = term.rpartition("*")
    return name, weight or "1"


def _known_name(written: object) -> str:
    name = re.sub(r"[-\s]", "_", str(written).strip().lower())
    if name in BOX_LOSSES:
        return name
    prefix = name.partition("_")[0]
    if prefix in MODIFIERS:
        bases = ", ".join(MODIFIERS[prefix].applies_to)
        raise IoULabError(
            f"unknown box loss {written!r}. '{prefix}_' goes before {bases}. "
            "A plugin's loss takes inner_ and focaler_ if it is registered with takes_prefixes=True."
        )
    unmodified = ", ".join(known for known in BOX_LOSSES if known.partition("_")[0] not in MODIFIERS)
    raise IoULabError(
        f"unknown box loss {written!r}.{suggestion(name, BOX_LOSSES)} Known: {unmodified}. Some also take inner_, "
        "focaler_ or alpha_ before their name. For your own loss, use --plugin."
    )
