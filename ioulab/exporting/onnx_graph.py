"""From a network to an ONNX model."""

import io
import math
from typing import Any

import numpy as np
import torch

from ioulab.checkpoints.metadata import ExportMeta
from ioulab.exporting.tracing import ModelToExport, tracing, without_native_stdout
from ioulab.models.backbone import Timm

# These names are YOLOv5's, which other programs look for.
INPUT = "images"
OUTPUT = "output0"
INPUT_AXES = {0: "batch", 2: "height", 3: "width"}
SLOT_AXIS = "anchors"
OPSET = 18  # the default, and the lowest that torch.export's exporter writes


def onnx_model(subject: ModelToExport, half: bool, opset: int | None) -> Any:
    """Return an ONNX model with one output. Inside it, the head's logits keep the layout's `logit_names`."""
    import onnx

    opset = opset or OPSET
    outputs = [OUTPUT, *subject.meta.layout.logit_names]
    exporter = _by_older_exporter if _needs_older_exporter(subject, opset) else _by_torch_export
    model = exporter(subject, half, opset, outputs)
    del model.graph.output[1:]
    _declare_shapes(model.graph, subject.meta)
    _state_kernel_shapes(model.graph)
    if subject.meta.is_fixed:
        _reshape_for_unsqueeze(model.graph)
    _drop_notes(model.graph)
    # Runtimes refuse an IR version that is newer than they are, even if the model does not need it.
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    onnx.helper.set_model_props(model, subject.meta.metadata())
    return model


def _needs_older_exporter(subject: ModelToExport, opset: int) -> bool:
    """Tell whether this is one of the two cases that torch.export cannot serve.

    It writes no opset below 18, and ONNX's converter cannot take its Splits lower. And with sizes left free, it works
    for many minutes on the formulas of timm's 'same' padding.
    """
    has_timm = any(isinstance(module, Timm) for module in subject.network.modules())
    return opset < OPSET or (has_timm and not subject.meta.is_fixed)


def _by_torch_export(subject: ModelToExport, half: bool, opset: int, outputs: list[str]) -> Any:
    """Export with torch.export, which is torch's current exporter."""
    module, example = subject.module(half)
    any_length = dict.fromkeys(INPUT_AXES, torch.export.Dim.DYNAMIC)
    with tracing("ONNX", f" Torch's older exporter may take it: try --opset {OPSET - 1}."):
        # Handed a module, torch.onnx would try further ways after a failure, and hide the first one's reason.
        program = torch.export.export(
            module, (example,), dynamic_shapes=None if subject.meta.is_fixed else (any_length,), strict=False
        )
        converted = torch.onnx.export(
            program, input_names=[INPUT], output_names=outputs, opset_version=opset, verbose=False
        )
        assert converted is not None
        model = converted.model_proto
        written = next(entry.version for entry in model.opset_import if not entry.domain)
        if written != opset:  # it only logs a conversion that failed
            raise ValueError(f"torch could not convert it from opset {written} to {opset}")
    return model


def _by_older_exporter(subject: ModelToExport, half: bool, opset: int, outputs: list[str]) -> Any:
    """Export with torch's older exporter, which is deprecated."""
    import onnx

    module, example = subject.module(half)
    buffer = io.BytesIO()
    advice = f" Try --opset {OPSET}." if opset < OPSET else " Try it without --dynamic."
    # On a failure it prints its whole graph, and it has no setting against that.
    with tracing(f"ONNX of opset {opset}", advice), without_native_stdout():
        torch.onnx.export(
            module,
            (example,),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=outputs,
            opset_version=opset,
            dynamic_axes=None if subject.meta.is_fixed else {INPUT: INPUT_AXES},
            dynamo=False,
        )
    return onnx.load_from_string(buffer.getvalue())


def _declare_shapes(graph: Any, meta: ExportMeta) -> None:
    """State the output's fixed lengths, and name the free lengths of a dynamic model."""
    input_lengths = graph.input[0].type.tensor_type.shape.dim
    output_lengths = graph.output[0].type.tensor_type.shape.dim
    for axis, length in enumerate(meta.layout.shape, 1):
        if length is not None:
            output_lengths[axis].dim_value = length
        elif not meta.is_fixed:
            output_lengths[axis].dim_param = SLOT_AXIS
    if not meta.is_fixed:
        for axis, name in INPUT_AXES.items():
            input_lengths[axis].dim_param = name
        output_lengths[0].dim_param = INPUT_AXES[0]
        del graph.value_info[:]  # its shapes are formulas in the exporter's own symbols


def _state_kernel_shapes(graph: Any) -> None:
    """Add an optional attribute that OpenCV 4 needs, and that some releases of torch leave out."""
    import onnx

    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    for node in graph.node:
        is_stated = any(attribute.name == "kernel_shape" for attribute in node.attribute)
        if node.op_type in ("Conv", "ConvTranspose") and not is_stated and node.input[1] in shapes:
            node.attribute.append(onnx.helper.make_attribute("kernel_shape", shapes[node.input[1]][2:]))


def _reshape_for_unsqueeze(graph: Any) -> None:
    """Turn each Unsqueeze of several axes, which OpenCV 4 lacks, into a Reshape to its known shape."""
    import onnx

    constants = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    for node in graph.node:
        if node.op_type != "Unsqueeze" or node.input[-1] not in constants or node.output[0] not in shapes:
            continue
        shape = [length.dim_value for length in shapes[node.output[0]]]
        if math.prod(constants[node.input[-1]].dims) > 1 and all(shape):
            node.op_type = "Reshape"
            node.input[-1] = f"{node.output[0]}_shape"
            graph.initializer.append(onnx.numpy_helper.from_array(np.array(shape, np.int64), node.input[-1]))


def _drop_notes(graph: Any) -> None:
    """Remove the exporter's notes, whose stack traces hold this machine's paths."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):  # a branch or a loop's body
                _drop_notes(attribute.g)
