import ast
import inspect

import pytest
from conftest import FOLDERS, ROOT

from ioulab.inference.predictor import Predictor
from ioulab.training.trainer import Trainer
from ioulab.utils.loss import DetectionLoss, V3Loss, V4Loss, V5Loss

SHARED = "the other modules in ioulab/"
LAYERS = [  # each may import from its own and those before it
    {"errors", "schema"},
    {"utils", "data"},
    {"files", "yaml_files"},
    {"models"},
    {SHARED},
    {"datasets"},
    {"inference"},
    {"evaluation"},
    {"training"},
    {"exporting"},
    {"study"},
    {"simulation"},
    {"check", "api"},
    {"cli", "__main__", "__init__"},
]
SCREEN = 50


def height(part):
    return next((number for number, layer in enumerate(LAYERS) if part in layer), LAYERS.index({SHARED}))


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("ioulab.") and name != "ioulab.__version__")


def test_imports_run_one_way():
    upwards = [
        f"{path.relative_to(ROOT)} imports {part}"
        for folder, place in FOLDERS.items()
        for path in (ROOT / folder).rglob("*.py")
        for part in imported_parts(path)
        if height(part)
        > height(f"{place}/{path.relative_to(ROOT / folder).as_posix()}".split("/")[1].removesuffix(".py"))
    ]
    assert upwards == []


@pytest.mark.parametrize(
    "functions",
    [
        (Trainer.train_epoch, Trainer.train_step, Trainer._predict),
        (DetectionLoss.__call__, V5Loss),
        (DetectionLoss.__call__, V4Loss, V3Loss),
        (Predictor.prepare, Predictor.predict, Predictor._run),
    ],
)
def test_what_everyone_reads_fits_on_a_screen(functions):
    assert sum(len(inspect.getsourcelines(one)[0]) for one in functions) <= SCREEN
