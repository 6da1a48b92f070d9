"""A study's tables: for the terminal and the report, for spreadsheets, and for a paper."""

import re
from collections.abc import Sequence
from dataclasses import astuple

from tabulate import tabulate

from ioulab.evaluation.matching import COCO_KEYS
from ioulab.study.report.result import ArmResult, Comparison, StudyResult
from ioulab.study.report.wording import caption, legend, points, provenance, signed_points, span
from ioulab.study.score import Basis, Score
from ioulab.system.tables import alignments, csv_text, printable, spreadsheet_text
from ioulab.training.history import SECONDS

TEXT_COLUMNS = 2  # of the main table and the table of seeds; the other columns align right
GAINS_TEXT_COLUMNS = 3
SUMMARY_METRICS = ("AP", "AP50", "AP75")
DIFFERENCE_COLUMNS = (
    "AP_diff",
    "AP_diff_low",
    "AP_diff_high",
    "AP_diff_images_low",
    "AP_diff_images_high",
    "seeds_for_one_point",
)
VIEWS_COLUMNS = ("views_AP", "views_AP_diff", "views_AP_diff_low", "views_AP_diff_high")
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
    """Return the table of each arm's verdict and mAP, with the header first. A phone shows only its left part."""
    rows = [_main_row(arm) for arm in study.arms]
    left_out = set()
    if study.basis is Basis.PLAIN:
        left_out.add("Views")
    if not any(arm.diverged for arm in study.arms):
        left_out.add("Diverged")
    header = [column for column in rows[0] if column not in left_out]
    return [header, *([row[column] for column in header] for row in rows)]


def _main_row(arm: ArmResult) -> dict[str, str]:
    comparison = arm.comparison
    sd = arm.sd()
    means = {
        "mAP50-95": points(arm.mean()) if sd is None else f"{points(arm.mean())} ± {points(sd)}",
        "mAP50": points(arm.mean("AP50")),
        "mAP75": points(arm.mean("AP75")),
        "Views": points(arm.judged_mean()),
    }
    return {
        "Arm": arm.name,
        "Verdict": arm.verdict,
        "Difference": signed_points(comparison.difference.mean) if comparison else "-",
        "95% over seeds": span(comparison.difference.low, comparison.difference.high) if comparison else "-",
        "95% over images": span(*comparison.over_images) if comparison and comparison.over_images else "-",
        **(means if arm.finished else dict.fromkeys(means, "-")),
        "Seeds": str(len(arm.scores)),
        "Diverged": str(arm.diverged),
        "Recipe": _recipe(arm),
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
    return [header, *(row + ["-"] * (len(header) - len(row)) for row in rows)]


def _recipe(arm: ArmResult) -> str:
    return arm.arm.hyp.recipe.recipe


def _run_cell(score: Score) -> str:
    return "diverged" if score.diverged else points(score.metric("AP"))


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
        row |= _views_cells(arm) if study.basis is not Basis.PLAIN else dict.fromkeys(VIEWS_COLUMNS)
        row["warnings"] = " ".join(provenance(study))
        rows.append(row)
    return _csv(rows)


def _difference_cells(comparison: Comparison | None) -> dict[str, object]:
    if comparison is None:
        return dict.fromkeys(DIFFERENCE_COLUMNS)
    over_images = comparison.plain_over_images or (None, None)
    values = (*astuple(comparison.plain_difference), *over_images, comparison.seeds_for_one_point)
    return dict(zip(DIFFERENCE_COLUMNS, values, strict=True))


def _views_cells(arm: ArmResult) -> dict[str, object]:
    difference = astuple(arm.comparison.difference) if arm.comparison else (None, None, None)
    return dict(zip(VIEWS_COLUMNS, (arm.judged_mean(), *difference), strict=True))


def runs_csv(study: StudyResult) -> str:
    """Return the text of runs.csv, which has a row per run."""
    rows = []
    for arm in study.arms:
        runs = zip(study.info.seeds, arm.scores, arm.weights, arm.judged_ap.tolist(), strict=False)
        for seed, score, weights, judged_ap in runs:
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
            row["views_AP"] = None if study.basis is Basis.PLAIN or score.diverged else judged_ap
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
    return f"{table}\n\n{_markdown_text(_notes(study))}\n"


def _notes(study: StudyResult) -> str:
    """Return the text that goes with the main table wherever it is pasted."""
    return " ".join(filter(None, (caption(study), legend(study), *provenance(study))))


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
        rf"\caption{{{_latex_text(_notes(study))}}}",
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
