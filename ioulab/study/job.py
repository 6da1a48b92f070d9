"""compare.py: every arm with every seed, and then the verdicts."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ioulab.files import locked
from ioulab.hyp import build_hyp
from ioulab.options.training import CompareOptions
from ioulab.study.arms import Arm, Contrast, arms_table
from ioulab.study.conditions import content_key
from ioulab.study.definition import Definition
from ioulab.study.lab import Lab
from ioulab.study.pool import Pool
from ioulab.study.progress import Progress
from ioulab.study.score import Score
from ioulab.study.worker import TUNING, RunTask, test_dataset, tuning_dataset
from ioulab.tables import counted, format_table, printable

if TYPE_CHECKING:
    from ioulab.study.outcome import Outcome

log = logging.getLogger(__name__)
GAIN_FACTORS = (1.0, 0.4, 2.5)  # of equals, the first wins
TUNING_SEED = 2**31  # none of a study's own


class Study:
    def __init__(self, definition: Definition) -> None:
        """Whatever is wrong with the arms or the splits is found here, before there is a folder."""
        self.definition, self.options, hyps = definition, definition.options, [arm.hyp for arm in definition.arms]
        self.lab = lab = Lab(self.options, self.options, definition.shelf, hyps, len(hyps) * len(definition.seeds))
        self.arms = [Arm(arm.name, lab.fitted(arm.hyp)) for arm in definition.arms]
        if self.options.tune_gain:
            tuning_dataset(lab.dataset)
        self.scored, self.score_name = lab.dataset, "score-val.json"
        if definition.split == "test":
            self.scored = test_dataset(lab.conditions.options, lab.dataset.names)[0]
            self.score_name = f"score-test-{content_key(self.scored)}.json"
        runs = [lab.conditions.run_key(arm.hyp, seed) for arm in self.arms for seed in definition.seeds]
        question = lab.conditions.run_key(self.arms[0].hyp, 0, self.score_name, self.options.tune_gain)
        self.record = lab.record([question, *runs]) | definition.plain()
        self.folder = definition.shelf.claim(self.record["contents"])
        self._pool: Pool | None = None
        self._runs: dict[str, Path] = {}  # by key: arms that are alike share their runs

    def run(self, spell: Callable[[CompareOptions], str]) -> Outcome:
        """`spell` gives the command for those options."""
        with locked(self.folder.path), contextlib.ExitStack() as self._resources:
            self.folder.write(self.record)
            self._announce()
            arms, trials = self._tune_gains() if self.options.tune_gain else (self.arms, {})
            seeds, split = self.definition.seeds, self.definition.split
            tasks = [[self._task(arm, seed, split, f"{arm.name} seed {seed}") for arm in arms] for seed in seeds]
            self._complete([task for of_seed in tasks for task in of_seed])  # seed by seed, so that pairs end together
            self._resources.close()
            from ioulab.study.outcome import Outcome, Setting  # SciPy and matplotlib are slow to import
            from ioulab.study.outputs import publish

            command = spell(self.definition.repeating_options(self.folder.path, self.record["automatic"]))
            setting = Setting(self.lab.setup.run, self.scored, split, list(seeds), command)
            outcome = Outcome.of(self.folder.path, setting, arms, list(zip(*tasks, strict=True)), trials)
            publish(outcome, self.options.noplots)
        return outcome

    def _announce(self) -> None:
        run, baseline = self.lab.setup.run, self.arms[0]
        log.info(
            "Each run: %s, batch %d, %s", f"{counted(run.epochs, 'epoch')} {run.framing}", run.batch_size, run.precision
        )
        contrasts = [Contrast.between(baseline.hyp.plain(), arm.hyp.plain()) for arm in self.arms[1:]]
        log.info("\n%s\n", format_table(arms_table(self.arms, contrasts), text_columns=2))
        for arm, contrast in zip(self.arms[1:], contrasts, strict=True):
            if caution := contrast.caution():
                log.warning("%s differs from the baseline in more than one thing: %s.", printable(arm.name), caution)
        log.info("Saving to %s", self.folder.path)

    def _task(self, arm: Arm, seed: int, split: str, label: str) -> RunTask:
        tuning = [TUNING] * (split == TUNING)
        key = self.lab.conditions.run_key(arm.hyp, seed, *tuning)
        folder = self._runs.setdefault(key, self.folder.run_folder(key, label.replace(" ", "-")))
        # The whole hyp, so that a run on fewer images gets the same fitted defaults.
        score_file = folder / ("score-val.json" if tuning else self.score_name)
        return RunTask(label, folder.absolute(), arm.hyp.plain(), seed, split, score_file.absolute())

    def _tune_gains(self) -> tuple[list[Arm], dict[str, dict[float, Score]]]:
        """The arms with their best gains, and the score of each gain that was tried."""
        tried = [
            [
                Arm(arm.name, build_hyp(arm.hyp.plain() | {"box": float(f"{arm.hyp.loss.box * factor:.6g}")}))
                for factor in GAIN_FACTORS
            ]
            for arm in self.arms
        ]
        tasks = [
            [self._task(one, TUNING_SEED, TUNING, f"{one.name} gain {one.hyp.loss.box:g}") for one in row]
            for row in tried
        ]
        self._complete([task for row in tasks for task in row], len(self.arms) * len(self.definition.seeds))
        trials = {
            arm.name: {task.hyp["box"]: Score.read(task.score_file) for task in row}
            for arm, row in zip(self.arms, tasks, strict=True)
        }
        return [max(row, key=lambda one: trials[one.name][one.hyp.loss.box].figure("AP")) for row in tried], trials

    def _complete(self, tasks: Sequence[RunTask], later: int = 0) -> None:
        """`later` runs may follow, in the same processes."""
        distinct = list({task.folder: task for task in reversed(tasks)}.values())[::-1]
        wanted = [task for task in distinct if not task.score_file.exists()]
        if len(wanted) < len(distinct):
            log.info("%d of %s are done already.", len(distinct) - len(wanted), counted(len(distinct), "run"))
        if not wanted:
            return
        progress = Progress((task.folder for task in wanted), self.lab.setup.run.epochs)
        pool = self._pool or self._open_pool(len(wanted) + later, progress.total + later * progress.epochs)
        with progress.shown():
            for done, task in enumerate(pool.run(wanted), 1):
                progress.open_runs.remove(task.folder)
                score = Score.read(task.score_file)
                result = (
                    f"diverged in epoch {len(score.history) + 1}" if score.diverged else f"AP {score.figure('AP'):.3f}"
                )
                log.info("[%d/%d] %s: %s%s", done, len(wanted), printable(task.label), result, progress.time_left())

    def _open_pool(self, runs: int, epochs: int) -> Pool:
        seats = self.lab.seats(runs)
        log.info("%s to train, %s", counted(runs, "run"), self.lab.describe_work(seats, runs, "about", epochs / runs))
        self._pool = self._resources.enter_context(self.lab.pool(self.folder.path, seats))
        return self._pool
