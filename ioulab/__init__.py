"""IoULab: YOLOv5-style detectors, trained with the box loss of your choice."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.3.0"
_HOMES = {
    "Detector": "inference.detector",
    "IoULabError": "errors",
    "Result": "inference.result",
    "box_loss": "utils.box_loss",
    "compare": "api",
    "export": "api",
    "load": "api",
    "register_block": "plugins",
    "register_box_loss": "plugins",
    "train": "api",
    "val": "api",
}
__all__ = [
    "Detector",
    "IoULabError",
    "Result",
    "box_loss",
    "compare",
    "export",
    "load",
    "register_block",
    "register_box_loss",
    "train",
    "val",
]


def _adopt_checkout_folders() -> None:
    """In a checkout, make the top-level folders our subpackages, as they are in a wheel."""
    package = Path(__file__).parent
    if (package / "utils").is_dir():
        return
    for name in ("utils", "models", "data"):
        spec = importlib.util.spec_from_file_location(f"{__name__}.{name}", package.parent / name / "__init__.py")
        assert spec is not None
        globals()[name] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)


_adopt_checkout_folders()

if TYPE_CHECKING:
    from ioulab.api import compare, export, load, train, val
    from ioulab.errors import IoULabError
    from ioulab.inference.detector import Detector
    from ioulab.inference.result import Result
    from ioulab.plugins import register_block, register_box_loss
    from ioulab.utils.box_loss import box_loss
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
