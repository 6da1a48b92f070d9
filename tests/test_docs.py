import contextlib
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, forget_plugins

from ioulab.cli.commands import COMMANDS
from ioulab.cli.flags import parse_flags
from ioulab.imaging.images import read_image, size_of
from ioulab.inference.video import USUAL_RATE, VideoWriter

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_settings_page_is_current():
    written = runpy.run_path(str(ROOT / "docs/write_settings.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == written


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (file or page.name)).read_text(encoding="utf-8"))
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors


def test_some_page_shows_each_image_in_docs():
    shown = {
        page.parent / name
        for page in PAGES
        for name in re.findall(r'<img src="([^"]+)"', page.read_text(encoding="utf-8"))
    }
    stored = [path for path in (ROOT / "docs").iterdir() if path.suffix in (".jpg", ".png")]
    assert shown == set(stored)


@pytest.mark.slow
def test_the_python_page_runs(cli, tiny_data, val_images, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").absolute().as_uri())
    Path("my.yaml").write_text(f"path: {tiny_data.parent}\n{tiny_data.read_text()}")
    shutil.copytree(val_images, "photos")
    shutil.copy(val_images / "val0000.jpg", "photo.jpg")
    code = "\n".join(python_blocks("python.md"))
    names = {}
    exec(code.replace("imgsz=320, ", "").replace("epochs=20", "epochs=2, imgsz=64, noplots=True"), names)
    mlflow = names["mlflow"]
    history = mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, "metrics/mAP_0.5-0.95")
    assert [metric.step for metric in history] == [0, 1]
    assert Path("annotated.jpg").exists()
    assert names["loss"].item() == pytest.approx(0.9769, abs=1e-4)


def commands_of(page):
    """Return each IoULab command in the page's shell blocks, as the command's name and arguments."""
    lines = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)).splitlines()
    found = (re.search(rf"(?:ioulab |[ /])({'|'.join(COMMANDS)})(?:\.py)?( .*|$)", line) for line in lines)
    return [[match[1], *shlex.split(match[2], comments=True)] for match in found if match]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_is_accepted(page):
    for name, *arguments in commands_of(page):
        assert parse_flags(COMMANDS[name].options, arguments, name, "")


def test_the_getting_started_page_works_from_the_wheel(cli, installed, demo_weights, val_images):
    cli("convert", val_images.parent.parent, "--to", "coco", "--out", "my-dataset")
    shutil.copy(demo_weights, "yolov5n.pt")
    pixels = read_image(val_images / "val0000.jpg")
    with contextlib.closing(VideoWriter(Path("clip.mp4"), size_of(pixels), USUAL_RATE)) as video:
        video.write(pixels, 0)
    shorter = {"320": "128", "10": "1", "3": "2", "imgsz=192,320": "imgsz=64,96"}
    for words in commands_of(ROOT / "docs/getting-started.md"):
        installed(*(shorter.get(word, word) for word in words))
    assert Path("runs/compare/exp/report.html").exists()
    assert len(Path("runs/detect/exp/predictions.csv").read_text().splitlines()) > 1


def test_the_export_page_runs(cli, demo_weights, tiny_data, val_images):
    shutil.copy(demo_weights, "best.pt")
    Path("my.yaml").write_text(f"path: {tiny_data.parent}\n{tiny_data.read_text()}")
    shutil.copytree(val_images, "photos")
    shutil.copy(val_images / "val0000.jpg", "photo.jpg")
    assert [cli(*words).code for words in commands_of(ROOT / "docs/export.md")] == [0, 0, 0, 0]
    names = {}
    exec(python_blocks("export.md")[0], names)
    assert names["rows"].shape == (6300, 8)


def test_the_plugins_of_the_docs_train(cli, quick):
    for name, page in (("my_loss.py", "losses.md"), ("my_block.py", "models.md")):
        Path(name).write_text(python_blocks(page)[0])
    Path("hyp.yaml").write_text("box_loss: my_loss")
    Path("model.yaml").write_text((ROOT / "models/yolov5n-se.yaml").read_text().replace("SE, []", "Gate, [5]"))
    outcome = cli(*quick, "--hyp", "hyp.yaml", "--cfg", "model.yaml", "--plugin", "my_loss.py", "my_block.py")
    forget_plugins()
    assert outcome.code == 0
