import ast
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT

FOLDERS = {"ioulab": "ioulab", "utils": "ioulab/utils", "models": "ioulab/models", "data": "ioulab/data"}
SOURCES = {
    f"{place}/{path.relative_to(ROOT / folder).as_posix()}": path
    for folder, place in FOLDERS.items()
    for path in (ROOT / folder).rglob("*.*")
    if path.suffix in (".py", ".yaml", ".typed", ".html")
}
LEAVES = {"errors", "schema"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder)
    for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=copy, check=True, capture_output=True
    )
    return next(copy.glob("dist/*.whl"))


def test_the_wheel_holds_the_source_and_nothing_else(wheel):
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == SOURCES.keys()


def test_the_installed_jobs_run_offline_beside_a_users_own_utils(wheel, tmp_path, quick):
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    for name in ("utils", "models"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong one')")
    (tmp_path / "site/sitecustomize.py").write_text(
        "import os, sys\n"
        "sys.addaudithook(lambda event, _: event in ('socket.connect', 'socket.getaddrinfo') and os._exit(99))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    for arguments in ([*quick, "--hyp", "hyp.eiou.yaml"], ["val"], ["detect"]):
        command = [sys.executable, "-m", "ioulab", *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        assert ("-m ioulab val --weights" if arguments[0] == "train" else "latest run") in result.stdout


@pytest.mark.parametrize(
    ("package", "allowed"), [("utils", {"utils"}), ("models", {"utils", "models", "files", "yaml_files"})]
)
def test_imports_run_one_way(package, allowed):
    for path in Path(ROOT, package).glob("*.py"):
        modules = [node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        assert {module.split(".")[1] for module in modules if module.startswith("ioulab.")} <= allowed | LEAVES, path
