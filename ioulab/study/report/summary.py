"""A study's tables: for the terminal and the report, and for spreadsheets."""

from collections.abc import Sequence
from dataclasses import astuple

from ioulab.study.progress import duration
from ioulab.study.report.result import ArmResult, Comparison, StudyResult
from ioulab.study.report.titles import level_title
from ioulab.study.report.wording import points, provenance, signed_points, span
from ioulab.study.score import Basis, Score
from ioulab.system.tables import csv_text, spreadsheet_text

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


def effects_table(study: StudyResult) -> list[list[str]]:
    """Return the table of each factor's effect in a crossed study."""
    rows = [["Change", "Verdict", "Effect", "95% over seeds", "Range"]]
    for effect in study.effects:
        change = f"{level_title(effect.factor, effect.level)}, against {level_title(effect.factor, 0)}"
        difference = effect.difference
        interval = span(difference.low, difference.high)
        rows.append([change, effect.verdict, signed_points(difference.mean), interval, span(*effect.spread)])
    return rows


def costs_table(study: StudyResult) -> list[list[str]]:
    """Return the table of each arm's precision, recall and costs."""
    unbeaten = {arm.name for arm in study.unbeaten}
    rows = [["Arm", "P", "R", "Parameters", "GFLOPs", "ms", "Training", "Unbeaten"]]
    for arm in study.arms:
        cost = arm.cost
        accuracy = [points(arm.mean(key)) if arm.has(key) else "-" for key in ("P", "R")]
        costs = [f"{cost.params:,}", f"{cost.gflops:g}", f"{cost.ms:g}"] if cost else ["-", "-", "-"]
        training = "-" if arm.training_seconds is None else duration(arm.training_seconds)
        rows.append([arm.name, *accuracy, *costs, training, "yes" if arm.name in unbeaten else "-"])
    return rows if unbeaten else [row[:-1] for row in rows]


def classes_table(study: StudyResult) -> list[list[str]]:
    """Return the table of each arm's mean mAP50-95 on each class that has objects."""
    names = study.info.dataset.names
    arms = [arm for arm in study.arms if arm.finished]
    means = [arm.class_means("AP", len(names)) for arm in arms]
    rows = [[names[class_id], *(points(by_class[class_id]) for by_class in means)] for class_id in study.scored_classes]
    return [["Class", *(arm.name for arm in arms)], *rows]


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
        rows.append(row | _cost_cells(arm))
    return _csv(rows)


def _cost_cells(arm: ArmResult) -> dict[str, object]:
    cost = arm.cost
    cells: dict[str, object] = {key: arm.mean(key) if arm.has(key) else None for key in ("P", "R")}
    values = (cost.params, f"{cost.gflops:g}", f"{cost.ms:g}", cost.machine) if cost else (None, None, None, None)
    cells |= zip(("params", "GFLOPs", "ms", "machine"), values, strict=True)
    return cells | {"train_seconds": None if arm.training_seconds is None else f"{arm.training_seconds:.1f}"}


def effects_csv(study: StudyResult) -> str:
    """Return the text of effects.csv, which has a row for each level of each factor but its first."""
    rows = []
    for effect in study.effects:
        factor = effect.factor
        row: dict[str, object] = {
            "factor": " ".join(factor.keys),
            "level": " ".join(map(str, factor.levels[effect.level])),
            "against": " ".join(map(str, factor.levels[0])),
        }
        row |= zip(("effect", "low", "high"), astuple(effect.difference), strict=True)
        row |= zip(("least", "most"), effect.spread, strict=True)
        rows.append(row | {"verdict": effect.verdict})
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
            row: dict[str, object] = {"arm": arm.name, "recipe": _recipe(arm), "seed": seed, **score.to_row()}
            row["weights"] = weights.relative_to(study.folder).as_posix()
            row["views_AP"] = None if study.basis is Basis.PLAIN or score.diverged else judged_ap
            rows.append(row | {"P": score.precision, "R": score.recall})
    return _csv(rows)


def _csv(rows: Sequence[dict[str, object]]) -> str:
    header = list(rows[0])
    cells = [[_csv_cell(value) for value in row.values()] for row in rows]
    return csv_text([header, *cells])


def _csv_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}"
    return spreadsheet_text(value) if isinstance(value, str) else value
