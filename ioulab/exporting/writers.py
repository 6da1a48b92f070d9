"""A writer for each format."""

from __future__ import annotations

import contextlib
import copy
import io
import json
import logging
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from ioulab import runtimes
from ioulab.card import ExportCard
from ioulab.errors import IoULabError, first_line, needs_extra
from ioulab.exporting.graph import Deployed
from ioulab.images import Pixels
from ioulab.inference.openvino_backend import LOGITS, METADATA
from ioulab.inference.torchscript_backend import CONFIG
from ioulab.models.network import Network
from ioulab.yaml_files import yaml_text

INPUT, OUTPUT = "images", "output0"
DYNAMIC_AXES = {INPUT: {0: "batch", 2: "height", 3: "width"}, OUTPUT: {0: "batch", 1: "anchors"}}
OPSET = 17
HEAD_CONVOLUTION = "/levels.{}/Conv"  # as the exporter names the nodes
DECODE_NODES = r"^/(?!rows\.|levels\.).*"


@dataclass(frozen=True)
class Source:
    network: Network
    card: ExportCard
    device: torch.device

    def module(self, half: bool) -> tuple[Deployed, Tensor]:
        """With an input to trace it on."""
        module = Deployed(self.network, self.card.frame if self.card.is_fixed else None, half).to(self.device).eval()
        shape = self.card.batch_size or 1, 3, *self.card.frame[::-1]
        return module, torch.zeros(shape, dtype=torch.half if half else torch.float32, device=self.device)


def import_libraries(formats: Sequence[str], simplify: bool) -> None:
    """So that a missing one is named before any work is done."""
    for kind in formats:
        if kind != "torchscript":
            with needs_extra(kind):
                import onnx  # noqa: F401
            (runtimes.onnxruntime if kind == "onnx" else runtimes.openvino)()
        if kind == "int8":
            runtimes.nncf()
    if simplify:
        with needs_extra("onnx"):
            import onnxslim  # noqa: F401


@contextlib.contextmanager
def _tracing(kind: str) -> Iterator[None]:
    """Tracing warns of whatever might go wrong. Whether it did is for the check of the written file to say."""
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # noqa: BLE001, a plugin's block can raise anything
        raise IoULabError(f"the model cannot be written as {kind}: {first_line(error)}") from None


def onnx_model(source: Source, half: bool = False, opset: int | None = None) -> Any:
    import onnx

    module, example = source.module(half)
    # On any failure the exporter would print its whole graph, and it has no setting against that.
    with _tracing("ONNX"), mock.patch.object(torch._C, "_jit_onnx_log", create=True):
        # The tracing exporter: the newer one starts at opset 18, past what many installed readers know.
        torch.onnx.export(
            module,
            (example,),
            buffer := io.BytesIO(),  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=[OUTPUT],
            opset_version=opset or OPSET,
            dynamic_axes=None if source.card.is_fixed else DYNAMIC_AXES,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    lengths = model.graph.output[0].type.tensor_type.shape.dim
    lengths[2].dim_value = 5 + len(source.card.names)
    onnx.helper.set_model_props(model, source.card.metadata())
    return model


def write_onnx(path: Path, source: Source, half: bool, opset: int | None, simplify: bool) -> None:
    import onnx

    model = onnx_model(source, half, opset)
    if simplify:
        import onnxslim

        model.graph.CopyFrom(onnxslim.slim(copy.deepcopy(model)).graph)
    onnx.checker.check_model(model)
    onnx.save(model, path)


def write_openvino(folder: Path, stem: str, source: Source, half: bool, calibration: Sequence[Pixels] = ()) -> None:
    """In INT8 if there are (batch, height, width, 3) inputs to calibrate on."""
    runtime, card = runtimes.openvino(), source.card
    # Not Core.read_model: this also joins each SiLU into one operator, which INT8 convolutions then absorb.
    model = runtime.convert_model(io.BytesIO(onnx_model(source).SerializeToString()))
    model = _quantised(model, calibration) if calibration else model
    nodes = {node.friendly_name: node for node in model.get_ops()}
    for level in range(len(source.network.head.levels)):
        nodes[HEAD_CONVOLUTION.format(level)].output(0).add_names({LOGITS.format(level)})
    for key, value in card.metadata().items():
        model.set_rt_info(value, [METADATA, key])
    folder.mkdir()
    runtime.save_model(model, folder / f"{stem}.xml", compress_to_fp16=half)
    for_yolov5 = {"stride": card.stride, "names": dict(enumerate(card.names))}
    (folder / f"{stem}.yaml").write_text(yaml_text(for_yolov5), encoding="utf-8")


def _quantised(model: Any, calibration: Sequence[Pixels]) -> Any:
    nncf = runtimes.nncf()
    logging.getLogger("nncf").setLevel(logging.ERROR)  # its own call would also mute any handler that others added
    inputs = nncf.Dataset(calibration, lambda pixels: pixels.transpose(0, 3, 1, 2) / np.float32(255))
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():  # its progress bars
        warnings.simplefilter("ignore")
        return nncf.quantize(
            model,
            inputs,
            preset=nncf.QuantizationPreset.MIXED,  # SiLU's range is lopsided
            subset_size=len(calibration),
            ignored_scope=nncf.IgnoredScope(patterns=[DECODE_NODES]),  # pixels and probabilities share no 8-bit scale
        )


class _InTuple(torch.nn.Module):
    """YOLOv5's TorchScript gives a tuple, whose first item its users take."""

    def __init__(self, module: Deployed) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.module(images),)


def write_torchscript(path: Path, source: Source, half: bool) -> None:
    (module, example), card = source.module(half), source.card
    config = card.metadata() | {
        "shape": list(example.shape),
        "stride": card.stride,
        "names": dict(enumerate(card.names)),
    }
    with _tracing("TorchScript"):
        traced = torch.jit.trace(_InTuple(module), example, check_trace=False)
        torch.jit.save(traced, buffer := io.BytesIO(), {CONFIG: json.dumps(config)})
    with zipfile.ZipFile(buffer) as whole, zipfile.ZipFile(path, "w") as shipped:
        for name in whole.namelist():
            if not name.endswith(".debug_pkl"):  # stack traces, with the paths of this machine
                shipped.writestr(name, whole.read(name))
