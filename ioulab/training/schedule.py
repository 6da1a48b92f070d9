"""Learning rate, momentum and gradient accumulation at each step of a run."""

import math
from typing import NamedTuple

from ioulab.hyp import RecipeSettings

DEFAULT_WARMUP_SHARE = 0.05


class Pace(NamedTuple):
    rate: float  # as a share of lr0
    bias_boost: float  # added to the biases' rate
    momentum: float
    accumulate: int  # batches per optimiser step


class Schedule:
    def __init__(self, recipe: RecipeSettings, epochs: int, steps_per_epoch: int, batch_size: int) -> None:
        self.recipe, self.steps_per_epoch, self.steps = recipe, steps_per_epoch, epochs * steps_per_epoch
        warmup_epochs = DEFAULT_WARMUP_SHARE * epochs if recipe.warmup_epochs is None else recipe.warmup_epochs
        self.warmup_steps = max(round(warmup_epochs * steps_per_epoch), recipe.warmup_steps)
        self.full_accumulation = max(recipe.nominal_batch / batch_size, 1)

    def at(self, step: int) -> Pace:
        recipe, rate = self.recipe, self._falling_rate(step)
        warmth = min((step + 1) / (self.warmup_steps + 1), 1)

        def warmed(start: float, end: float) -> float:
            return start + (end - start) * warmth

        return Pace(
            rate=warmed(0, rate),
            bias_boost=warmed(recipe.warmup_bias_lr, 0),
            momentum=warmed(
                recipe.momentum if recipe.warmup_momentum is None else recipe.warmup_momentum, recipe.momentum
            ),
            accumulate=round(warmed(1, self.full_accumulation)),
        )

    def _falling_rate(self, step: int) -> float:
        recipe = self.recipe
        if recipe.lr_every == "epoch":
            step -= step % self.steps_per_epoch
        fallen = max(step / self.steps - recipe.lr_hold, 0) / (1 - recipe.lr_hold)
        if recipe.cos_lr:
            fallen = (1 - math.cos(math.pi * fallen)) / 2
        return 1 + (recipe.lrf - 1) * fallen
