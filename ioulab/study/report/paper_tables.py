"""What a paper's two tables hold: the ablation, and AP by class. `table_text.py` and `latex.py` write them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ioulab.study.design import Factor
from ioulab.study.report import titles, wording
from ioulab.study.report.costs import Cost
from ioulab.study.report.result import ArmResult, StudyResult
from ioulab.study.report.verdicts import Verdict
from ioulab.study.score import Basis
from ioulab.system.tables import listed

METRICS = {"P": "P", "R": "R", "AP50": "mAP50", "AP": "mAP50-95"}
MARKS = {"worse": "†", "unstable": "‡"}
MOST_COMPONENTS = 6  # with more, the arms' names have to tell them apart
MOST_KEYS_IN_A_COMPONENT = 2
MOST_TICKED_RIVALS = 3  # levels of one factor, of which an arm has one at most
MISSING = "-"


@dataclass(frozen=True)
class Cell:
    """Holds a cell's text. A column of ticks has any text where it is ticked."""

    text: str
    spread: str = ""  # the standard deviation, which follows a ±
    verdict: Verdict | None = None  # of the metric that was tested

    @property
    def mark(self) -> str:
        """Return the sign that follows the number, if its verdict has one."""
        return MARKS.get(self.verdict or "", "")


@dataclass(frozen=True)
class Column:
    """Holds a column with its heading. Columns of text and of ticks come first, and say what a row is."""

    title: str
    cells: Sequence[Cell]
    kind: Literal["text", "tick", "number"] = "number"
    unit: str = ""
    group: str = ""  # a heading above this column and its neighbours


@dataclass(frozen=True)
class PaperTable:
    """Holds a table, its caption, and the notes below it."""

    columns: Sequence[Column]
    caption: str
    notes: str = ""


def ablation_table(study: StudyResult) -> PaperTable:
    """Return the table with a row per arm: its components, its accuracy and its costs."""
    components = _component_columns(study)
    names = Column("Method", [Cell(arm.title) for arm in study.arms], "text")
    rows = list(zip(*(column.cells for column in components), strict=True))
    are_told_apart = len(set(rows)) == len(study.arms)
    lead = components if study.info.names_are_generated and are_told_apart else [names, *components]
    metrics = [
        Column(title, [_metric_cell(arm, key) for arm in study.arms], unit="%") for key, title in METRICS.items()
    ]

    def cost_column(title: str, spell: Callable[[Cost], str], unit: str = "") -> Column:
        return Column(title, [Cell(spell(arm.cost) if arm.cost else MISSING) for arm in study.arms], unit=unit)

    costs = [
        cost_column("Params", lambda cost: f"{cost.params / 1e6:.2f}", "M"),
        cost_column("GFLOPs", lambda cost: _three_digits(cost.gflops)),
        cost_column("FPS", lambda cost: f"{1000 / cost.ms:.0f}" if cost.ms < 100 else f"{1000 / cost.ms:.2g}"),
    ]
    spread = "Mean ± standard deviation" if any(arm.sd() is not None for arm in study.arms) else "Results"
    caption = f"{spread} at the last epoch, {wording.scored_on(study)}."
    has_ticks = any(column.kind == "tick" for column in components)
    return PaperTable([*lead, *metrics, *costs], caption, _ablation_notes(study, has_ticks))


def _three_digits(value: float) -> str:
    return f"{value:#.3g}".rstrip(".") if value < 1000 else f"{value:.0f}"


def _metric_cell(arm: ArmResult, key: str) -> Cell:
    verdict = arm.verdict if key == "AP" else None
    if not arm.has(key):
        return Cell(MISSING, verdict=verdict)
    sd = arm.sd(key)
    return Cell(wording.points(arm.mean(key)), "" if sd is None else wording.points(sd), verdict)


def _component_columns(study: StudyResult) -> list[Column]:
    """Return the columns that say how the arms differ. A factor of many keys has none: only a name sums it up."""
    factors = _shown_factors(study)
    columns = [column for factor in factors for column in _factor_columns(factor, len(study.design.factors) == 1)]
    names = [arm.title for arm in study.arms]
    columns = [column for column in columns if [cell.text for cell in column.cells] != names]
    return columns if len(columns) <= MOST_COMPONENTS else []


def _shown_factors(study: StudyResult) -> list[Factor]:
    return [factor for factor in study.design.factors if len(factor.keys) <= MOST_KEYS_IN_A_COMPONENT]


def _factor_columns(factor: Factor, is_alone: bool) -> list[Column]:
    """Return a column of ticks for each component that a level adds. Amounts, and many rivals, get their values."""
    by_arm = [titles.components(factor, level) for level in factor.level_of_arm]
    components = list(dict.fromkeys(component for own in by_arm for component in own))
    are_rivals = all(len(own) <= 1 for own in by_arm)
    is_amount = any(type(value) in (int, float) for level in factor.levels for value in level)
    if is_amount or (are_rivals and len(components) > (1 if is_alone else MOST_TICKED_RIVALS)):
        values = zip(*(factor.levels[level] for level in factor.level_of_arm), strict=True)
        return [
            Column(titles.key_title(key), [Cell(titles.value_title(key, value)) for value in own], "text")
            for key, own in zip(factor.keys, values, strict=True)
        ]
    return [
        Column(component, [Cell("1" if component in own else "") for own in by_arm], "tick") for component in components
    ]


def _ablation_notes(study: StudyResult, has_ticks: bool) -> str:
    sentences = [wording.conditions(study)]
    if has_ticks:
        first = listed([titles.level_title(factor, 0) for factor in _shown_factors(study)])
        sentences.append(f"A tick marks a change from the first row, which has {first}.")
    if any(arm.spec.settings.tile for arm in study.arms):
        sentences.append("With tiles, GFLOPs are for one tile.")
    sentences += _marks_legend(study)
    if machine := study.timed_on:
        sentences.append(f"FPS is for one image at a time, with resizing and NMS, on {machine}.")
    return " ".join([*sentences, *wording.provenance(study)])


def _marks_legend(study: StudyResult) -> list[str]:
    baseline = "the first row" if study.baseline is study.arms[0] else study.baseline.title
    over_views = "" if study.basis is Basis.PLAIN else f", on mAP50-95 averaged over {study.basis.value}"
    test = f"paired test at the 5% level{over_views}"
    meanings = [
        f"{sign} is significantly {verdict}"
        for sign, verdict in (("bold", "better"), (MARKS["worse"], "worse"))
        if any(arm.verdict == verdict for arm in study.arms)
    ]
    sentences = []
    if meanings:
        sentences.append(f"In mAP50-95, {' and '.join(meanings)} than {baseline} ({test}).")
    elif study.compared and study.bound is not None:
        sentences.append(f"No row differs significantly from {baseline} ({test}).")
    if study.with_verdict("unstable"):
        sentences.append(f"{MARKS['unstable']} marks a row with runs that diverged; they are left out of its means.")
    return sentences


def class_table(study: StudyResult) -> PaperTable:
    """Return the table of each arm's AP50 and AP on each class. The longer of the two lists gives the rows."""
    class_ids = study.scored_classes
    class_names = [study.info.dataset.names[class_id] for class_id in class_ids]
    arm_names = [arm.title for arm in study.arms]
    class_count = len(study.info.dataset.names)
    means = {
        key: np.array([arm.class_means(key, class_count)[class_ids] for arm in study.arms]) for key in ("AP50", "AP")
    }
    lead, rows, groups = "Method", arm_names, class_names
    if len(class_names) > len(arm_names):
        lead, rows, groups = "Class", class_names, arm_names
        means = {title: values.T for title, values in means.items()}
    columns = [Column(lead, [Cell(name) for name in rows], "text")]
    for index, group in enumerate(groups):
        for title, values in means.items():
            cells = [Cell(MISSING if np.isnan(value) else wording.points(value)) for value in values[:, index]]
            columns.append(Column(title, cells, group=group))
    caption = f"AP50 and AP (IoU 0.50 to 0.95) by class in percent, {wording.scored_on(study)}."
    return PaperTable(columns, caption, " ".join(["These means are not tested.", *wording.provenance(study)]))
