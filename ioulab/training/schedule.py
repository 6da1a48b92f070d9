"""The learning rate, momentum and gradient accumulation at each step of a run."""

import math
from typing import NamedTuple

from ioulab.config.hyp import RecipeSettings

DEFAULT_WARMUP_SHARE = 0.05


class StepSchedule(NamedTuple):
    """What the schedule says of one step."""

    lr_factor: float  # of each group's peak learning rate
    extra_bias_lr: float  # added to the biases' learning rate
    momentum: float
    accumulate: int  # batches per optimizer step


class Schedule:
    """A linear warm-up, then a learning rate that is held and falls to the end of the run."""

    def __init__(self, recipe: RecipeSettings, epochs: int, steps_per_epoch: int, batch_size: int) -> None:
        self.recipe = recipe
        self.steps_per_epoch = steps_per_epoch
        self.steps = epochs * steps_per_epoch
        warmup_epochs = DEFAULT_WARMUP_SHARE * epochs if recipe.warmup_epochs is None else recipe.warmup_epochs
        self.warmup_steps = max(round(warmup_epochs * steps_per_epoch), recipe.warmup_steps)
        self.full_accumulation = max(recipe.nominal_batch / batch_size, 1)
        # Weight decay acts once per optimizer step, so it follows the images that a step really holds.
        images_per_step = batch_size * round(self.full_accumulation)
        self.weight_decay_scale = images_per_step / (recipe.nominal_batch or images_per_step)

    def at(self, step: int) -> StepSchedule:
        """Return the values for a step, which counts batches from the start of the run."""
        recipe = self.recipe
        warmup_progress = min((step + 1) / (self.warmup_steps + 1), 1)
        first_momentum = recipe.momentum if recipe.warmup_momentum is None else recipe.warmup_momentum

        def warmed(start: float, end: float) -> float:
            return start + (end - start) * warmup_progress

        return StepSchedule(
            lr_factor=warmed(0, self._falling_factor(step)),
            extra_bias_lr=warmed(recipe.warmup_bias_lr, 0),
            momentum=warmed(first_momentum, recipe.momentum),
            accumulate=round(warmed(1, self.full_accumulation)),
        )

    def _falling_factor(self, step: int) -> float:
        recipe = self.recipe
        if recipe.lr_every == "epoch":
            step -= step % self.steps_per_epoch
        fallen = max(step / self.steps - recipe.lr_hold, 0) / (1 - recipe.lr_hold)
        if recipe.cos_lr:
            fallen = (1 - math.cos(math.pi * fallen)) / 2
        return 1 + (recipe.lrf - 1) * fallen
