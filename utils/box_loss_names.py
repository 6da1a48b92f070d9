"""Reading the name of a box loss, or of a mix of them. Nothing here needs torch."""

import re
from collections.abc import Iterable, Mapping

from ioulab.errors import IoULabError, suggestion
from ioulab.schema import Rule, convert
from ioulab.utils.iou import BOX_LOSSES, MODIFIERS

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
        raise IoULabError(f"unknown box loss {written!r}. '{prefix}_' goes before {bases}.")
    unmodified = ", ".join(known for known in BOX_LOSSES if known.partition("_")[0] not in MODIFIERS)
    raise IoULabError(
        f"unknown box loss {written!r}.{suggestion(name, BOX_LOSSES)} Known: {unmodified}. Some also take inner_, "
        "focaler_ or alpha_ before their name. For your own loss, use --plugin."
    )
