"""Importing ONNX Runtime, OpenVINO and NNCF. By default they report their use to their makers."""

import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from ioulab.errors import IoULabError, needs_extra

TELEMETRY = "openvino_telemetry"
# Both packages install the same files, so each overwrites the other, and removing one breaks the other.
GPU_STEPS = "run: pip uninstall -y onnxruntime onnxruntime-gpu, and then: pip install onnxruntime-gpu"


def required(package: str) -> Any:
    """Import one of IoULab's own requirements, which an updated checkout may not have installed yet."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise IoULabError(f"{error.name} is not installed, and this needs it. Run: pip install {package}") from None


def onnxruntime() -> Any:
    """Import ONNX Runtime with its telemetry off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # disable_telemetry_events() comes too late for the first event
    runtime = required("onnxruntime")
    if not hasattr(runtime, "InferenceSession"):
        raise IoULabError(
            "onnxruntime is half removed. Run: pip uninstall -y onnxruntime onnxruntime-gpu, "
            "and then: pip install onnxruntime (or onnxruntime-gpu, for CUDA)"
        )
    runtime.disable_telemetry_events()
    return runtime


def openvino() -> Any:
    """Import OpenVINO with its telemetry off."""
    with needs_extra("openvino"), _without_telemetry():
        runtime = importlib.import_module("openvino")
    runtime.Type.u8.to_dtype()  # its first use of NumPy deadlocks if two threads make it at once
    return runtime


def nncf() -> Any:
    """Import NNCF, OpenVINO's quantiser, with its telemetry off."""
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # NNCF imports it, and it warns of no CUDA
    with needs_extra("int8"), _without_telemetry():
        return importlib.import_module("nncf")


@contextlib.contextmanager
def _without_telemetry() -> Iterator[None]:
    """Hide the telemetry package. OpenVINO and NNCF then use a stub that sends nothing."""
    loaded = sys.modules.get(TELEMETRY)
    sys.modules[TELEMETRY] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[TELEMETRY]
        if loaded:
            sys.modules[TELEMETRY] = loaded
