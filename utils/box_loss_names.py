"""Reading the name of a box loss, or of a mix of them. Nothing here needs torch."""

import re
from collections.abc import Iterable, Mapping

from ioulab.errors import IoULabError, suggestion
from ioulab.schema import Rule, convert
from ioulab.utils.iou import BOX_LOSSES, MODIFIERS


def parse_mix(written: object) -> dict[str, float]:
    """Names and weights, from a name, a mapping such as {ciou: 0.5, nwd: 0.5}, or '0.5*ciou + 0.5*nwd'."""
    if isinstance(written, Mapping):
        parts = list(written.items())
    else:
        terms = (term.rpartition("*") for term in re.split(r"(?<!\de)\+", str(written)))
        parts = [(name, weight or 1) for weight, _, name in terms]
    mix = {_known_name(name): convert(weight, float, Rule("", above=0)) for name, weight in parts}
    if not mix or len(mix) < len(parts):
        raise IoULabError("name each loss of a mix once, as in {ciou: 0.5, nwd: 0.5}.")
    return mix


def parse_box_loss(written: object) -> str:
    """The one spelling of a loss or a mix."""
    return " + ".join(name if weight == 1 else f"{weight}*{name}" for name, weight in parse_mix(written).items())


def parse_box_losses(written: Iterable[object]) -> list[str]:
    """What --box-loss gives. People put commas between the names too."""
    try:
        return [
            parse_box_loss(name)
            for word in written
            for name in str(word).split(",")
            if name.strip() or not str(word).strip(", ")
        ]
    except IoULabError as error:
        raise IoULabError(f"--box-loss: {error}") from None


def _known_name(written: object) -> str:
    name = re.sub(r"[-\s]", "_", str(written).strip().lower())
    if name in BOX_LOSSES:
        return name
    prefix = name.partition("_")[0]
    if prefix in MODIFIERS:
        raise IoULabError(f"unknown box loss {written!r}. '{prefix}_' goes before {', '.join(MODIFIERS[prefix][2])}.")
    plain = ", ".join(known for known in BOX_LOSSES if known.partition("_")[0] not in MODIFIERS)
    raise IoULabError(
        f"unknown box loss {written!r}.{suggestion(name, BOX_LOSSES)} Known: {plain}; some with inner_, focaler_ or "
        "alpha_ before them; and your own, with --plugin."
    )


def constants_of(box_loss: str) -> set[str]:
    return {constant for name in parse_mix(box_loss) for constant in BOX_LOSSES[name].constants}
