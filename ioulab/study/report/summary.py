"""A study's tables: for the terminal and the report, for spreadsheets, and for a paper."""

import re
from collections.abc import Sequence

from ioulab.evaluation.matching import COCO_KEYS
from ioulab.study.report.result import ArmResult, StudyResult
from ioulab.study.report.wording import caption, legend, seed_count
from ioulab.system.tables import csv_text, printable, signed, span, spreadsheet_text
from ioulab.training.history import SECONDS

FIGURES = ("AP", "AP50", "AP75")
DIFFERENCE_COLUMNS = (
    "AP_diff",
    "AP_diff_low",
    "AP_diff_high",
    "AP_diff_images_low",
    "AP_diff_images_high",
    "seeds_for_one_point",
)
LATEX_SPECIALS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def main_table(outcome: StudyResult) -> list[list[str]]:
    """The header first. The first three columns are text."""
    rows = [_cells(arm) for arm in outcome.arms]
    if any(arm.diverged for arm in outcome.arms):
        rows = [row | {"Diverged": str(arm.diverged)} for row, arm in zip(rows, outcome.arms, strict=True)]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _cells(arm: ArmResult) -> dict[str, str]:
    one, sd = arm.comparison, arm.sd()
    return {
        "Arm": arm.name,
        "Recipe": arm.arm.hyp.recipe.recipe,
        "Verdict": arm.verdict,
        "AP": f"{arm.mean():.3f}" + ("" if sd is None else f" ± {sd:.3f}"),
        "AP50": f"{arm.mean('AP50'):.3f}",
        "AP75": f"{arm.mean('AP75'):.3f}",
        "Difference": signed(one.difference.mean) if one else "-",
        "95% over seeds": span(one.difference.low, one.difference.high) if one else "-",
        "95% over images": span(*one.over_images) if one else "-",
        "Seeds for 0.01": seed_count(one.seeds_for_one_point) if one else "-",
    }


def gains_table(outcome: StudyResult) -> list[list[str]]:
    """With --tune-gain."""

    def tried(arm: ArmResult) -> str:
        scores = sorted(arm.gains_tried.items())
        return ", ".join(
            f"{gain:g}: " + ("diverged" if score.diverged else f"{score.figure('AP'):.3f}") for gain, score in scores
        )

    rows = [[arm.name, arm.arm.hyp.recipe.recipe, tried(arm), f"{arm.arm.hyp.loss.box:g}"] for arm in outcome.arms]
    return [["Arm", "Recipe", "Gain: AP on held-out training images", "Chosen"], *rows]


def seeds_table(outcome: StudyResult) -> list[list[str]]:
    rows = [
        [
            arm.name,
            arm.arm.hyp.recipe.recipe,
            *("diverged" if one.diverged else f"{one.figure('AP'):.3f}" for one in arm.scores),
        ]
        for arm in outcome.arms
    ]
    return [["Arm", "Recipe", *(f"Seed {seed}" for seed in outcome.info.seeds)], *rows]


def summary_csv(outcome: StudyResult) -> str:
    header = [
        "arm",
        "loss",
        "recipe",
        "box_gain",
        "seeds",
        "diverged",
        *(name for key in FIGURES for name in (key, f"{key}_sd")),
        *DIFFERENCE_COLUMNS,
        "verdict",
    ]
    rows = []
    for arm in outcome.arms:
        hyp, one = arm.arm.hyp, arm.comparison
        figures = [figure for key in FIGURES for figure in (arm.mean(key), arm.sd(key))]
        gap = (
            [one.difference.mean, one.difference.low, one.difference.high, *one.over_images, one.seeds_for_one_point]
            if one
            else [None] * len(DIFFERENCE_COLUMNS)
        )
        rows.append(
            [
                arm.name,
                hyp.loss.label,
                hyp.recipe.recipe,
                str(hyp.loss.box),
                len(arm.scores),
                arm.diverged,
                *figures,
                *gap,
                arm.verdict,
            ]
        )
    return _csv([header, *rows])


def runs_csv(outcome: StudyResult) -> str:
    rows = [
        [
            *(arm.name, arm.arm.hyp.recipe.recipe, seed, "diverged" if score.diverged else "done", len(score.history)),
            *(None if score.figure(key) < 0 else score.figure(key) for key in COCO_KEYS),
            round(sum(row[SECONDS] for row in score.history)),
            weights.relative_to(outcome.folder).as_posix(),
        ]
        for arm in outcome.arms
        for seed, score, weights in zip(outcome.info.seeds, arm.scores, arm.weights, strict=True)
    ]
    return _csv([["arm", "recipe", "seed", "status", "epochs", *COCO_KEYS, "seconds", "weights"], *rows])


def _csv(rows: Sequence[Sequence[object]]) -> str:
    def cell(value: object) -> object:
        return (
            f"{value:.6f}" if isinstance(value, float) else spreadsheet_text(value) if isinstance(value, str) else value
        )

    return csv_text([cell(value) for value in row] for row in rows)


def markdown(outcome: StudyResult) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", printable(text))

    header, *rows = main_table(outcome)
    rule = ["---"] * 3 + ["---:"] * (len(header) - 3)
    lines = ["| " + " | ".join(row) + " |" for row in (header, rule, *(map(escaped, row) for row in rows))]
    return "\n".join(lines) + f"\n\n{escaped(caption(outcome))} {legend(outcome)}\n"


def latex(outcome: StudyResult) -> str:
    def escaped(text: str) -> str:
        plain = "".join(LATEX_SPECIALS.get(one, f"\\{one}" if one in "&%$#_{}" else one) for one in printable(text))
        return re.sub(r"(?<!\S)-(?=\d)", "$-$", plain)

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in main_table(outcome))
    columns = "lll" + "r" * (len(main_table(outcome)[0]) - 3)
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{escaped(caption(outcome))} {legend(outcome)}}}",
        rf"\resizebox{{\textwidth}}{{!}}{{\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
