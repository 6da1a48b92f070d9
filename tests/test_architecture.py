import ast

from conftest import FOLDERS, ROOT

LAYERS = [  # each may import from its own and from those before it
    {"errors", "schema", "data"},
    {"system"},
    {"utils"},
    {"models"},
    {"config", "imaging", "plugins"},
    {"checkpoints"},
    {"datasets"},
    {"inference"},
    {"evaluation"},
    {"audit"},
    {"training"},
    {"exporting", "study", "simulation", "diagnosis"},
    {"search"},
    {"api"},
    {"cli", "__main__", "__init__"},
]
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("ioulab.") and name != "ioulab.__version__")


def test_imports_run_one_way():
    upwards = []
    for folder, package in FOLDERS.items():
        for path in (ROOT / folder).rglob("*.py"):
            own_part = f"{package}/{path.relative_to(ROOT / folder).as_posix()}".split("/")[1].removesuffix(".py")
            upwards += [f"{path} imports {part}" for part in imported_parts(path) if HEIGHTS[part] > HEIGHTS[own_part]]
    assert upwards == []
