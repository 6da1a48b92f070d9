"""The Python API and the tutorial, in a real Jupyter kernel."""

import os
import re
import shutil

import nbformat
import pytest
from conftest import NO_NETWORK, ROOT, copy_source
from nbclient import NotebookClient

pytestmark = pytest.mark.slow
TUTORIAL = ROOT / "tutorial.ipynb"
EPOCH_LINE = r"(?m)^ +(\d+/\d+) +\d"


def execute(notebook, folder, **variables):
    """Run the notebook in that folder with no network, and return its cells by id. It may install into `site`."""
    site = folder / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(NO_NETWORK)
    environment = os.environ | {"PYTHONPATH": str(site), "IPYTHONDIR": str(folder / "ipython")} | variables
    environment["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")
    NotebookClient(notebook, timeout=600).execute(cwd=str(folder), env=environment)
    return {cell.id: cell for cell in notebook.cells}


def stream(cell, name):
    return "".join(output.text for output in cell.outputs if output.get("name") == name)


def on_screen(cell):
    """Return what the cell printed, without the progress bars that were overwritten."""
    return "\n".join(line.rpartition("\r")[2] for line in stream(cell, "stdout").split("\n"))


def images(cell):
    return [kind for output in cell.outputs for kind in output.get("data", ()) if kind.startswith("image/")]


@pytest.fixture(scope="module")
def cells(tmp_path_factory, tiny_data):
    """A session as in Colab, where the root logger has a handler, but with no ipywidgets."""
    pytest.importorskip("torch")
    sources = {
        "setup": f"""
import logging, sys
sys.modules["ipywidgets"] = None
logging.basicConfig()
import ioulab
log = logging.getLogger("ioulab")
def logging_state():
    return [(logger.level, logger.propagate, logger.handlers[:]) for logger in (logging.root, log)]
before = logging_state()
settings = dict(data={str(tiny_data)!r}, imgsz=64, epochs=2, noplots=True, device="cpu")
""",
        "train": "(run := ioulab.train(**settings))",
        "nested": "_ = ioulab.train(**settings, on_epoch=lambda row: ioulab.load(run.best))",
        "val": "ioulab.val(run.best)",
        "compare": "ioulab.compare(**settings, box_loss=['ciou', 'eiou'], seeds=1, jobs=1)",
        "restored": """
try:
    ioulab.val("missing.pt")
except ioulab.IoULabError:
    print(logging_state() == before)
""",
        "silenced": "log.setLevel('ERROR'); _ = ioulab.train(**settings); log.setLevel('NOTSET')",
        "configured": "logging.basicConfig(level='INFO', force=True); _ = ioulab.val(run.best)",
    }
    notebook = nbformat.v4.new_notebook()
    notebook.cells = [nbformat.v4.new_code_cell(source, id=name) for name, source in sources.items()]
    return execute(notebook, tmp_path_factory.mktemp("notebook"))


@pytest.mark.parametrize("name", ["train", "nested"])
def test_training_shows_a_bar_each_epoch_once_and_the_table(cells, name):
    assert re.search(r"\rEpoch 2/2: +0%", stream(cells[name], "stdout"))
    assert re.findall(EPOCH_LINE, on_screen(cells[name])) == ["1/2", "2/2"]
    assert len(re.findall(r"(?m)^Class +Images", on_screen(cells[name]))) == 1
    assert "%|" not in on_screen(cells[name])
    assert stream(cells[name], "stderr") == ""


def test_validation_shows_its_table(cells):
    assert re.search(r"(?m)^triangle +\d", on_screen(cells["val"]))


def test_a_study_shows_its_own_progress_and_not_its_runs(cells):
    printed = stream(cells["compare"], "stdout")
    assert "\rTraining:" in printed
    assert "Epoch 1/2" not in printed
    assert re.findall(EPOCH_LINE, on_screen(cells["compare"])) == []
    assert re.findall(r"(?m)^\[(\d)/2\]", on_screen(cells["compare"])) == ["1", "2"]
    assert "Verdict" in printed
    assert stream(cells["compare"], "stderr") == ""


@pytest.mark.parametrize("name", ["train", "val", "compare"])
def test_a_result_is_one_short_line_as_a_cells_value(cells, name):
    assert re.fullmatch(r"<\w+: .*AP\S* \d\.\d{3}.{,99}>", cells[name].outputs[-1].data["text/plain"])


def test_logging_is_left_as_it_was_after_an_error_too(cells):
    assert on_screen(cells["restored"]) == "True\n"


def test_the_users_own_logging_settings_decide(cells):
    assert cells["silenced"].outputs == []
    assert stream(cells["configured"], "stderr").count("Results saved to") == 1
    assert "Results saved to" not in stream(cells["configured"], "stdout")


def test_the_tutorial_is_valid_and_stores_no_outputs():
    notebook = nbformat.read(TUTORIAL, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def zip_like_finder(source, archive):
    """Zip a folder as a Mac's Finder does, with a second top folder that holds each file's attributes."""
    attributes = source.parent / "__MACOSX" / source.name
    attributes.mkdir(parents=True)
    for path in source.iterdir():
        (attributes / f"._{path.name}").write_bytes(b"\x00\x05\x16\x07")
    shutil.make_archive(archive.with_suffix(""), "zip", source.parent)


def test_the_tutorial_runs_from_a_zip_made_on_a_mac(tmp_path, tiny_data, demo_weights):
    source = copy_source(tmp_path / "download/IoULab copy")
    other_project = source / ".venv/lib/pandas"
    other_project.mkdir(parents=True)
    (other_project / "pyproject.toml").write_text("")
    zip_like_finder(source, tmp_path / "ioulab.zip")
    notebook = nbformat.read(TUTORIAL, as_version=4)
    settings = {"data": str(tiny_data), "weights": str(demo_weights), "imgsz": 160, "epochs": 1, "device": "cpu"}
    next(cell for cell in notebook.cells if cell.id == "settings").source += f"\nsettings = {settings}"
    notebook.cells.append(nbformat.v4.new_code_cell("print(ioulab.__file__)", id="origin"))
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # pip reads the last inverted
    cells = execute(notebook, tmp_path, PIP_TARGET=str(tmp_path / "site"), **offline)

    assert on_screen(cells["origin"]).startswith(str(tmp_path / "site"))
    assert re.findall(EPOCH_LINE, on_screen(cells["train"])) == ["1/1"]
    assert re.search(r"\d (ellipse|rectangle|triangle)", on_screen(cells["boxes"]))
    assert "[6/6]" in on_screen(cells["compare"])
    assert "Verdict" in on_screen(cells["compare"])
    assert [len(images(cells[name])) for name in ("curves", "boxes", "differences")] == [1, 3, 1]
    assert len(images(cells["misses"])) == len(list(tmp_path.glob("runs/train/exp/worst_misses.jpg")))
    assert "".join(stream(cell, "stderr") for cell in cells.values() if cell.cell_type == "code") == ""
    for name in ("winner.pt", "winner.onnx", "report.html"):
        assert (tmp_path / "runs/compare/exp" / name).exists()
