"""A writer for each format."""

from __future__ import annotations

import copy
import io
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ioulab.checkpoints.metadata import ExportMeta
from ioulab.errors import needs_extra
from ioulab.exporting.graph import ExportedNetwork
from ioulab.exporting.tracing import ModelToExport, quiet, tracing
from ioulab.imaging.images import Pixels
from ioulab.inference.backends import runtimes
from ioulab.inference.backends.openvino_backend import METADATA
from ioulab.inference.backends.torchscript_backend import CONFIG, require_torchscript
from ioulab.system.yaml_files import yaml_text


def import_libraries(formats: Sequence[str], simplify: bool) -> None:
    """Import what those formats need, so that a missing library is reported before any work is done."""
    for kind in formats:
        if kind == "torchscript":
            require_torchscript()
            continue
        runtimes.required("onnx")
        runtimes.required("onnxscript")
        if kind == "onnx":
            runtimes.onnxruntime()
        else:
            runtimes.openvino()
        if kind == "int8":
            runtimes.nncf()
    if simplify:
        with needs_extra("onnx"):
            import onnxslim  # noqa: F401


def write_onnx(path: Path, model: Any, simplify: bool) -> None:
    """Write the ONNX model. With `simplify`, fold its constants first."""
    import onnx

    if simplify:
        import onnxslim

        model = copy.deepcopy(model)
        with tracing("simplified ONNX", " Leave --simplify out."):
            model.graph.CopyFrom(onnxslim.slim(copy.deepcopy(model)).graph)
    onnx.checker.check_model(model)
    onnx.save(model, path)


def write_openvino(
    folder: Path, stem: str, onnx_model: Any, meta: ExportMeta, half: bool, calibration: Sequence[Pixels] = ()
) -> None:
    """Convert the ONNX model and write it. Given (batch, height, width, 3) calibration inputs, write INT8."""
    runtime = runtimes.openvino()
    with tracing("OpenVINO"):
        # Not Core.read_model: this also joins each SiLU into one operator, which INT8 convolutions then absorb.
        model = runtime.convert_model(io.BytesIO(onnx_model.SerializeToString()))
    if calibration:
        model = _quantised(model, meta, calibration)
    for key, value in meta.metadata().items():
        model.set_rt_info(value, [METADATA, key])
    folder.mkdir()
    try:
        runtime.save_model(model, folder / f"{stem}.xml", compress_to_fp16=half)
        # Some releases truncate a file without an error, so read it back. Windows cannot move a mapped file.
        runtime.Core().read_model(folder / f"{stem}.xml", config={"ENABLE_MMAP": False})
    except RuntimeError:  # its text is that of a C++ stream, without the system's reason
        raise OSError("OpenVINO could not save it, as when the disk is full") from None
    for_yolov5 = {"stride": meta.stride, "names": dict(enumerate(meta.names))}
    (folder / f"{stem}.yaml").write_text(yaml_text(for_yolov5), encoding="utf-8")


def _quantised(model: Any, meta: ExportMeta, calibration: Sequence[Pixels]) -> Any:
    nncf = runtimes.nncf()
    inputs = nncf.Dataset(calibration, lambda pixels: pixels.transpose(0, 3, 1, 2) / np.float32(255))
    scope_class = getattr(nncf, "Scope", None) or nncf.IgnoredScope  # its newer name, and its deprecated one
    # Pixels and probabilities share no 8-bit scale. Nodes that only compute shapes are unknown to NNCF.
    decode = scope_class(names=sorted(_decode_nodes(model, meta)), validate=False)
    with quiet():
        return nncf.quantize(
            model,
            inputs,
            preset=nncf.QuantizationPreset.MIXED,  # SiLU's range is lopsided
            subset_size=len(calibration),
            ignored_scope=decode,
        )


def _decode_nodes(model: Any, meta: ExportMeta) -> set[str]:
    """Return the names of the nodes that come after the head's convolutions."""
    logits = set(meta.layout.logit_names)
    names: set[str] = set()
    for node in model.get_ordered_ops():
        inputs = node.input_values()
        if any(tensor.names & logits or tensor.node.friendly_name in names for tensor in inputs):
            names.add(node.friendly_name)
    return names


class _InTuple(torch.nn.Module):
    """Wraps the output in a tuple, as YOLOv5's TorchScript files do. Their users take its first item."""

    def __init__(self, module: ExportedNetwork) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.module(images)[0],)


def write_torchscript(path: Path, subject: ModelToExport, half: bool) -> None:
    """Trace the model, and write it with its metadata."""
    module, example = subject.module(half)
    meta = subject.meta
    width, height = meta.frame
    config = meta.metadata() | {
        "shape": [meta.batch_size or 1, 3, height, width],
        "stride": meta.stride,
        "names": dict(enumerate(meta.names)),
    }
    buffer = io.BytesIO()
    with tracing("TorchScript"):
        traced = torch.jit.trace(_InTuple(module), example, check_trace=False)
        torch.jit.save(traced, buffer, {CONFIG: json.dumps(config)})
    with zipfile.ZipFile(buffer) as whole, zipfile.ZipFile(path, "w") as shipped:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):  # stack traces, with the paths of this machine
                shipped.writestr(name, whole.read(name))
