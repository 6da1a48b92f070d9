"""Matching a model's classes to a dataset's, by name."""

import logging
import re
from collections.abc import Sequence

from ioulab.errors import IoULabError

log = logging.getLogger(__name__)


def match_classes(model: Sequence[str], dataset: Sequence[str]) -> dict[int, int]:
    """The dataset's class for each of the model's that it has."""
    if len(model) == len(dataset) and (list(model) == list(dataset) or _unnamed(model) or _unnamed(dataset)):
        return {number: number for number in range(len(model))}
    wanted = {_key(name): number for number, name in enumerate(dataset)}
    matches = {number: wanted[_key(name)] for number, name in enumerate(model) if _key(name) in wanted}
    distinct = len(wanted) == len(dataset) and len(set(matches.values())) == len(matches)
    if not distinct or len(matches) < min(len(model), len(dataset)):
        raise IoULabError(
            f"the model's classes do not match the dataset's by name. Model: {', '.join(model)}. "
            f"Dataset: {', '.join(dataset)}. Use the model's names in the dataset's 'names'."
        )
    if len(matches) < len(dataset):
        unknown = [name for number, name in enumerate(dataset) if number not in matches.values()]
        log.warning("The model does not know these classes, whose objects count as missed: %s.", ", ".join(unknown))
    return matches


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).casefold()


def _unnamed(names: Sequence[str]) -> bool:
    return all(name == f"class{number}" for number, name in enumerate(names))
