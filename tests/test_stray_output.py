"""A process prints only IoULab's own output, up to its very end. Libraries write to stderr, so that stays empty."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
SCRIPT = """
import sys
import ioulab

if __name__ == "__main__":
    settings = {"data": sys.argv[1], "imgsz": 64, "epochs": 1, "noplots": True, "device": "cpu"}
    ioulab.train(**settings)
    ioulab.compare(**settings, box_loss=["ciou", "eiou"], seeds=1, jobs=2)
"""
# Exit handlers run in the reverse of their order, so this one comes after ours.
AT_EXIT = """
import atexit, gc
from ioulab.system.process import tune_process

frozen = gc.get_freeze_count()
atexit.register(lambda: print(gc.get_freeze_count() > frozen))
tune_process()
"""


def python(folder, *arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_training_ends_with_its_own_last_line(tmp_path, quick):
    assert python(tmp_path, "-m", "ioulab", *quick).splitlines()[-1].endswith("--report")


def test_a_script_and_its_studys_workers_print_nothing(tmp_path, tiny_data):
    pytest.importorskip("torch")
    (tmp_path / "script.py").write_text(SCRIPT)
    assert python(tmp_path, "script.py", tiny_data) == ""


def test_the_last_collections_are_skipped_unless_nanobind_would_report_leaks(tmp_path):
    assert python(tmp_path, "-c", AT_EXIT) == "True\n"
    extension = "nb_func = type('nb_func', (), {'__module__': 'nanobind'})"
    assert python(tmp_path, "-c", AT_EXIT + extension) == "False\n"
