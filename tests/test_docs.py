import re
import runpy
import shutil
from pathlib import Path

import pytest
from conftest import ROOT
from test_plugins import forget_plugins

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
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


def test_the_python_page_runs(cli, tiny_data, val_images, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").absolute().as_uri())
    Path("my.yaml").write_text(f"path: {tiny_data.parent}\n{tiny_data.read_text()}")
    shutil.copytree(val_images, "photos")
    shutil.copy(val_images / "val0000.jpg", "photo.jpg")
    code, names = "\n".join(python_blocks("python.md")), {}
    exec(code.replace("imgsz=320, ", "").replace("epochs=20", "epochs=2, imgsz=64, noplots=True"), names)
    mlflow = names["mlflow"]
    history = mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, "metrics/mAP_0.5-0.95")
    assert [one.step for one in history] == [0, 1]
    assert Path("annotated.jpg").exists()
    assert names["loss"].item() == pytest.approx(0.9769, abs=1e-4)


def test_the_plugins_of_the_docs_train(cli, quick):
    for name, page in (("my_loss.py", "losses.md"), ("my_block.py", "models.md")):
        Path(name).write_text(python_blocks(page)[0])
    Path("hyp.yaml").write_text("box_loss: my_loss")
    Path("model.yaml").write_text((ROOT / "models/yolov5n-se.yaml").read_text().replace("SE, []", "Gate, [5]"))
    outcome = cli(*quick, "--hyp", "hyp.yaml", "--cfg", "model.yaml", "--plugin", "my_loss.py", "my_block.py")
    forget_plugins()
    assert outcome.code == 0
