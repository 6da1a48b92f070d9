"""A study's tables: for the terminal and the report, for spreadsheets, and for a paper."""

import re
from collections.abc import Sequence

from tabulate import tabulate

from ioulab.evaluation.matching import COCO_KEYS
from ioulab.study.report.result import ArmResult, Comparison, StudyResult
from ioulab.study.report.wording import caption, legend, seed_count
from ioulab.study.score import Score
from ioulab.system.tables import alignments, csv_text, printable, signed, span, spreadsheet_text
from ioulab.training.history import SECONDS

TEXT_COLUMNS = 3  # of the main table and the table of gains; the other columns hold numbers
SUMMARY_METRICS = ("AP", "AP50", "AP75")
DIFFERENCE_COLUMNS = (
    "AP_diff",
    "AP_diff_low",
    "AP_diff_high",
    "AP_diff_images_low",
    "AP_diff_images_high",
    "seeds_for_one_point",
)
LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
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


def main_table(study: StudyResult) -> list[list[str]]:
    """Return the table of each arm's mAP and verdict, with the header first."""
    rows = [_main_row(arm) for arm in study.arms]
    if any(arm.diverged for arm in study.arms):
        for row, arm in zip(rows, study.arms, strict=True):
            row["Diverged"] = str(arm.diverged)
    header = list(rows[0])
    return [header, *(list(row.values()) for row in rows)]


def _main_row(arm: ArmResult) -> dict[str, str]:
    comparison = arm.comparison
    sd = arm.sd()
    return {
        "Arm": arm.name,
        "Recipe": _recipe(arm),
        "Verdict": arm.verdict,
        "mAP50-95": f"{arm.mean():.3f}" if sd is None else f"{arm.mean():.3f} ± {sd:.3f}",
        "mAP50": f"{arm.mean('AP50'):.3f}",
        "mAP75": f"{arm.mean('AP75'):.3f}",
        "Difference": signed(comparison.difference.mean) if comparison else "-",
        "95% over seeds": span(comparison.difference.low, comparison.difference.high) if comparison else "-",
        "95% over images": span(*comparison.over_images) if comparison else "-",
        "Seeds for 0.01": seed_count(comparison.seeds_for_one_point) if comparison else "-",
    }


def gains_table(study: StudyResult) -> list[list[str]]:
    """Return the table of the box gains that --tune-gain tried and chose."""
    rows = [["Arm", "Recipe", "Gain: mAP50-95 on held-out training images", "Chosen"]]
    for arm in study.arms:
        tried = ", ".join(f"{gain:g}: {_run_cell(score)}" for gain, score in sorted(arm.gains_tried.items()))
        rows.append([arm.name, _recipe(arm), tried, f"{arm.arm.hyp.loss.box:g}"])
    return rows


def seeds_table(study: StudyResult) -> list[list[str]]:
    """Return the table of each run's mAP50-95, with a row per arm and a column per seed."""
    header = ["Arm", "Recipe", *(f"Seed {seed}" for seed in study.info.seeds)]
    rows = [[arm.name, _recipe(arm), *map(_run_cell, arm.scores)] for arm in study.arms]
    return [header, *rows]


def _recipe(arm: ArmResult) -> str:
    return arm.arm.hyp.recipe.recipe


def _run_cell(score: Score) -> str:
    return "diverged" if score.diverged else f"{score.metric('AP'):.3f}"


def summary_csv(study: StudyResult) -> str:
    """Return the text of summary.csv, which has a row per arm."""
    rows = []
    for arm in study.arms:
        loss = arm.arm.hyp.loss
        row: dict[str, object] = {
            "arm": arm.name,
            "loss": loss.label,
            "recipe": _recipe(arm),
            "box_gain": str(loss.box),
            "seeds": len(arm.scores),
            "diverged": arm.diverged,
        }
        for key in SUMMARY_METRICS:
            row[key] = arm.mean(key)
            row[f"{key}_sd"] = arm.sd(key)
        row |= _difference_cells(arm.comparison)
        row["verdict"] = arm.verdict
        rows.append(row)
    return _csv(rows)


def _difference_cells(comparison: Comparison | None) -> dict[str, object]:
    if comparison is None:
        return dict.fromkeys(DIFFERENCE_COLUMNS)
    difference = comparison.difference
    values = (difference.mean, difference.low, difference.high, *comparison.over_images, comparison.seeds_for_one_point)
    return dict(zip(DIFFERENCE_COLUMNS, values, strict=True))


def runs_csv(study: StudyResult) -> str:
    """Return the text of runs.csv, which has a row per run."""
    rows = []
    for arm in study.arms:
        for seed, score, weights in zip(study.info.seeds, arm.scores, arm.weights, strict=True):
            row: dict[str, object] = {
                "arm": arm.name,
                "recipe": _recipe(arm),
                "seed": seed,
                "status": "diverged" if score.diverged else "done",
                "epochs": len(score.history),
            }
            for key in COCO_KEYS:
                value = score.metric(key)
                row[key] = None if value < 0 else value  # COCO gives -1 for a size with no objects
            row["seconds"] = round(sum(epoch[SECONDS] for epoch in score.history))
            row["weights"] = weights.relative_to(study.folder).as_posix()
            rows.append(row)
    return _csv(rows)


def _csv(rows: Sequence[dict[str, object]]) -> str:
    header = list(rows[0])
    cells = [[_csv_cell(value) for value in row.values()] for row in rows]
    return csv_text([header, *cells])


def _csv_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}"
    return spreadsheet_text(value) if isinstance(value, str) else value


def markdown(study: StudyResult) -> str:
    """Return the main table and its caption as Markdown."""
    header, *rows = main_table(study)
    cells = [[_markdown_text(cell) for cell in row] for row in rows]
    table = tabulate(cells, header, "pipe", colalign=alignments(rows, TEXT_COLUMNS), disable_numparse=True)
    return f"{table}\n\n{_markdown_text(caption(study))} {legend(study)}\n"


def _markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", printable(text))


def latex(study: StudyResult) -> str:
    """Return the main table and its caption as LaTeX.

    tabulate's booktabs format leaves | as it is, and a [ or * that starts a row would be read as part of the last.
    """
    table = main_table(study)
    header, *rows = (" & ".join(map(_latex_text, row)) + r" \\" for row in table)
    columns = "".join(alignment[0] for alignment in alignments(table, TEXT_COLUMNS))
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{_latex_text(caption(study))} {legend(study)}}}",
        rf"\resizebox{{\textwidth}}{{!}}{{\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _latex_text(text: str) -> str:
    escaped = printable(text).translate(str.maketrans(LATEX_ESCAPES))
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", escaped)  # a minus sign, not a hyphen
