import zipfile

from conftest import FOLDERS, ROOT

SOURCES = {
    f"{place}/{path.relative_to(ROOT / folder).as_posix()}": path
    for folder, place in FOLDERS.items()
    for path in (ROOT / folder).rglob("*.*")
    if path.suffix in (".py", ".yaml", ".typed", ".html")
}


def test_the_wheel_holds_the_source_and_nothing_else(wheel):
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == SOURCES.keys()


def test_the_installed_jobs_run_offline_beside_a_users_own_utils(installed, tmp_path, quick):
    for name in ("utils", "models"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong one')")
    assert "-m ioulab val --weights" in installed(*quick, "--hyp", "hyp.eiou.yaml")
    assert all("latest run" in installed(job) for job in ("val", "detect", "export"))
