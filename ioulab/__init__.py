"""IoULab: YOLOv5-style detectors, trained with the box loss of your choice."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.4.0"


def _adopt_checkout_folders() -> None:
    """In a checkout, make the top-level folders into subpackages of ioulab, as they are in a wheel."""
    package = Path(__file__).parent
    if (package / "utils").is_dir():
        return
    for name in ("utils", "models", "data"):
        spec = importlib.util.spec_from_file_location(f"{__name__}.{name}", package.parent / name / "__init__.py")
        assert spec is not None
        subpackage = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = subpackage
        globals()[name] = subpackage


_adopt_checkout_folders()

# Each public name is imported at its first use, as some of them need torch. Type checkers need plain imports.
if TYPE_CHECKING:
    from ioulab.api import compare as compare
    from ioulab.api import export as export
    from ioulab.api import load as load
    from ioulab.api import train as train
    from ioulab.api import val as val
    from ioulab.errors import IoULabError as IoULabError
    from ioulab.inference.detector import Detector as Detector
    from ioulab.inference.result import Result as Result
    from ioulab.plugins import register_block as register_block
    from ioulab.plugins import register_box_loss as register_box_loss
    from ioulab.utils.box_loss import box_loss as box_loss
else:
    _MODULE_OF = {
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
    __all__ = list(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
