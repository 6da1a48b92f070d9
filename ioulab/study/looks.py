"""A *look* is a number of seeds at which a study gives verdicts. Each look is a new chance of a false verdict.

So a study records its looks, and spends its 5% across them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ioulab.study.definition import MAX_SEEDS, SEEDS
from ioulab.study.store import StudyRecord

ALPHA = 0.05
FIRST_ALPHA = 0.0375  # most studies with a fixed number of seeds look only once
FIRST_ROUND = 3  # seeds
ROUND_GROWTH = 1.4


@dataclass(frozen=True)
class Look:
    """Holds one look, and the chances of error that it was given."""

    seeds: int
    comparisons: int
    alpha: float  # that any arm is falsely called better or worse
    margin_alpha: float  # that one arm is falsely called equivalent, or that the bound on the other arms is wrong


@dataclass(frozen=True)
class Looks:
    """Holds a study's looks, in the order in which they were taken."""

    taken: tuple[Look, ...] = ()  # also by other studies, at the same runs
    rounds: tuple[int, ...] = ()  # the seeds after each round of this study's latest command

    @classmethod
    def longest(cls, records: Iterable[StudyRecord]) -> Looks:
        """Return the longest history of looks among studies that have judged the same runs."""
        return max(map(cls.of_record, records), key=lambda looks: (len(looks.taken), looks.comparisons), default=cls())

    @classmethod
    def of_record(cls, record: StudyRecord) -> Looks:
        """Read a study's looks. Format 1 recorded none, so its number of seeds counts as its first."""
        if "looks" not in record:
            seeds = record["options"]["seeds"] or SEEDS
            return cls(cls().including(seeds, len(record["arms"]) - 1, MAX_SEEDS).taken, (seeds,))
        return cls(tuple(Look(**look) for look in record["looks"]), tuple(record["rounds"]))

    def to_dict(self) -> StudyRecord:
        """Return the looks as a study's record holds them."""
        return {"looks": [dataclasses.asdict(look) for look in self.taken], "rounds": list(self.rounds)}

    @property
    def comparisons(self) -> int:
        """Return the most arms that were compared with a baseline. Dropping some later must not flatter the rest."""
        return max((look.comparisons for look in self.taken), default=0)

    def at(self, seeds: int) -> Look:
        """Return the look at that many seeds."""
        return next(look for look in self.taken if look.seeds == seeds)

    def catching_up(self, other: Looks, seeds: int) -> Looks:
        """Return the history on which a look at that many seeds builds: another study's, if it goes on from this one.

        A look that was taken already keeps its history, so that no later study changes a finished one's verdicts.
        """
        own_seeds = {look.seeds for look in self.taken}
        goes_on = own_seeds <= {look.seeds for look in other.taken} and other.comparisons >= self.comparisons
        return other if goes_on and seeds not in own_seeds else self

    def including(self, seeds: int, comparisons: int, max_seeds: int, is_automatic: bool = False) -> Looks:
        """Return these looks with one at that many seeds. To look at the same seeds again costs nothing.

        What is left of the 5% is spread evenly over the looks that can still come up to `max_seeds`. One more share is
        always kept, so a study can go on without end.
        """
        if seeds < 2 or not comparisons:
            return self
        if any(look.seeds == seeds for look in self.taken):
            comparisons = max(comparisons, self.at(seeds).comparisons)
            widened = dataclasses.replace(self.at(seeds), comparisons=comparisons)
            return Looks(tuple(widened if look.seeds == seeds else look for look in self.taken))
        later_looks = len(_rounds_after(seeds, max_seeds)) if is_automatic else max(max_seeds - seeds, 0)
        shares = later_looks + 2
        alpha = (ALPHA - sum(look.alpha for look in self.taken)) / shares
        margin_alpha = (ALPHA - sum(look.margin_alpha for look in self.taken)) / shares
        if not self.taken and not is_automatic:
            alpha = FIRST_ALPHA
        return Looks((*self.taken, Look(seeds, comparisons, alpha, margin_alpha)))

    def plan_rounds(self, max_seeds: int) -> Sequence[int]:
        """Return the seeds after each round of --seeds auto. They repeat the study's earlier rounds, and go on."""
        first = min(FIRST_ROUND, max_seeds)
        earlier = [seeds for seeds in self.rounds if first <= seeds <= max_seeds] or [first]
        return [*earlier, *_rounds_after(earlier[-1], max_seeds)]


def _rounds_after(seeds: int, max_seeds: int) -> list[int]:
    """Return the later rounds, which grow as 3, 5, 7, 10, 14: fewer looks leave more of the 5% for each."""
    rounds = []
    while seeds < max_seeds:
        seeds = min(max(seeds + 2, round(seeds * ROUND_GROWTH)), max_seeds)
        rounds.append(seeds)
    return rounds
