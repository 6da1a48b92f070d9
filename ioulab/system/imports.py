"""Finding the user's own modules that a Python file imports, without running anything."""

import ast
import contextlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

INSTALLED = {"site-packages", "dist-packages"}


def local_imports(file: Path, known_modules: Iterable[str] = ()) -> dict[str, Path]:
    """Return the file of each local module that `file` imports, directly or not, by a name such as 'losses/core.py'.

    A module is local unless it belongs to Python, to IoULab or to an installed package. Imports inside functions count
    too. `known_modules` adds imports that the source does not show.
    """
    files: dict[str, Path] = {}
    waiting = [*known_modules, *_imported_names(file, package="")]
    while waiting:
        for module, path in _local_files(waiting.pop()):
            is_package = path.stem == "__init__"
            parent = module.rpartition(".")[0]
            package = module if is_package else parent
            name = "/".join([*filter(None, package.split(".")), path.name])
            if name not in files:
                files[name] = path
                waiting += _imported_names(path, package)
    return files


def _imported_names(file: Path, package: str) -> Iterator[str]:
    """Yield the dotted names in the file's import statements. The last part of a name may be no module."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or one that is never imported after all
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # a relative import outside a package
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


def _local_files(dotted_name: str) -> Iterator[tuple[str, Path]]:
    """Yield the name and the file of each local package and module along a dotted name."""
    top, *rest = dotted_name.split(".")
    if top == "ioulab" or top in sys.stdlib_module_names:
        return
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # a module that was made in memory, such as __main__
        return
    module = top
    while spec:
        folders = list(spec.submodule_search_locations or ())
        if spec.origin and Path(spec.origin).is_file():  # a folder with no __init__.py has no file
            if INSTALLED & set(Path(spec.origin).parts):
                return
            yield module, Path(spec.origin)
        if not rest:
            return
        part = rest.pop(0)
        module = f"{module}.{part}"
        spec = PathFinder.find_spec(part, folders)
