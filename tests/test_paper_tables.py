"""A paper's tables compile at full size whatever they hold, and names are spelt as papers spell them."""

import dataclasses
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from ioulab.study.report import titles
from ioulab.study.report.latex import latex_table
from ioulab.study.report.latex_text import latex_text
from ioulab.study.report.paper_tables import Cell, Column, PaperTable

needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
GREEK = "".join(chr(code) for code in (*range(0x391, 0x3AA), *range(0x3AC, 0x3CA)) if code != 0x3A2)


def compile_latex(body):
    """Fails on any error, and on anything that sticks out of a page of one column or of two."""
    for layout in ("onecolumn", "twocolumn"):
        with tempfile.TemporaryDirectory() as folder:
            preamble = rf"\documentclass[{layout}]{{article}}\usepackage{{amssymb,booktabs,graphicx}}"
            document = f"{preamble}\\begin{{document}}\\sloppy Text.\n{body}\\end{{document}}"
            Path(folder, "paper.tex").write_text(document, encoding="utf-8")
            command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stdout[-1500:]
        assert not any(words in done.stdout for words in ("Overfull", "too large")), done.stdout[-1500:]


def ablation(names, components):
    rows = len(names)
    lead = [Column("Method", [Cell(name) for name in names], "text")]
    ticks = [Column(title, [Cell("1")] * rows, "tick") for title in components]
    scores = [Cell("88.8", "10.8", verdict) for verdict in ("better", "worse", "unstable")] * rows
    metrics = [Column(title, scores[:rows], unit="%") for title in ("P", "R", "mAP50", "mAP50-95")]
    costs = [Column(title, [Cell("123.45")] * rows) for title in ("Params", "GFLOPs", "FPS")]
    return PaperTable([*lead, *ticks, *metrics, *costs], "Mean ± sd, in 100% of a_b.", "A note. " * 70)


def by_class(classes, arms):
    lead = Column("Class", [Cell(name) for name in classes], "text")
    cells = [Cell("100.0")] * len(classes)
    return PaperTable(
        [lead, *(Column(title, cells, group=arm) for arm in arms for title in ("AP50", "AP"))], "By class."
    )


@needs_latex
@pytest.mark.slow
def test_any_table_fits_a_page_of_one_column_or_two():
    odd_names = [
        "[1]*",
        "=<b>&a_b|$%^~\\{#",
        'Größe "é" 5µm ≥ 2 → ✓',
        "W" * 60,
        "a long name " * 6,
        GREEK[:30],
        GREEK[30:],
    ]
    tables = [
        ablation(["baseline", "+CA"], ["CA", "WIoU v3", "0.5 CIoU + 0.5 NWD"]),
        ablation(odd_names, ["α-CIoU", *"ABCDE"]),  # noqa: RUF001
        ablation([f"arm {index}" for index in range(100)], []),
        by_class([f"class {index}" for index in range(80)], [*odd_names, *(f"arm {index}" for index in range(30))]),
    ]
    long = ablation([f"arm {index}" for index in range(36)], [])
    wrapping = Column("Model", [Cell("a name that takes two lines")] * 36, "text")
    tables.append(dataclasses.replace(long, columns=[long.columns[0], wrapping, *long.columns[1:]]))
    latex = "".join(latex_table(table, f"table {index}") for index, table in enumerate(tables))
    assert not any(command in latex for command in ("resizebox", "scalebox", "XeLaTeX"))
    compile_latex(latex)


def test_letters_that_pdflatex_lacks_are_kept_and_pointed_out():
    latex = latex_table(ablation(["基线"], []), "exp")
    assert ("基线 &" in latex, "XeLaTeX" in latex) == (True, True)
    assert latex_text("α-IoU, λ -1") == r"$\alpha$-IoU, $\lambda$ $-$1"  # noqa: RUF001


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("ciou", "CIoU"),
        ("iou", "IoU"),
        ("focal-eiou", "Focal-EIoU"),
        ("inner_mpdiou", "Inner-MPDIoU"),
        ("shape_iou", "Shape-IoU"),
        ("wiou3", "WIoU v3"),
        ("ciou + nwd", "CIoU + NWD"),
        ("0.7*ciou + 0.3*nwd", "0.7 CIoU + 0.3 NWD"),
        ("yolo11n-ca/eiou", "YOLO11n-CA/EIoU"),
        ("yolov3-tiny", "YOLOv3-tiny"),
        ("yolov5n.pt", "yolov5n.pt"),
        ("+WIoU", "+WIoU"),
        ("baseline", "baseline"),
    ],
)
def test_names_are_spelt_as_in_papers(name, title):
    assert titles.arm_title(name) == title
