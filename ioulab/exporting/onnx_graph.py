"""From a network to an ONNX model."""

import io
import math
from typing import Any

import numpy as np
import torch

from ioulab.exporting.tracing import Source, tracing, without_native_stdout
from ioulab.inference.backends.openvino_backend import LOGITS
from ioulab.models.backbone import Timm

INPUT, OUTPUT = "images", "output0"
INPUT_AXES = {0: "batch", 2: "height", 3: "width"}
OUTPUT_AXES = ("batch", "anchors")
OPSET = 18  # the default, and the lowest that torch.export's exporter writes


def onnx_model(source: Source, half: bool, opset: int | None) -> Any:
    """Gives a model with one output. Inside it, each level's tensor before the decode is named `logits<N>`."""
    import onnx

    opset = opset or OPSET
    outputs = [OUTPUT, *(LOGITS.format(level) for level in range(len(source.network.head.spec.strides)))]
    exporter = _traced if _needs_older_exporter(source, opset) else _exported
    model = exporter(source, half, opset, outputs)
    del model.graph.output[1:]
    _declare_shapes(model.graph, source)
    _state_kernel_shapes(model.graph)
    if source.meta.is_fixed:
        _reshape_for_unsqueeze(model.graph)
    _drop_notes(model.graph)
    # Runtimes refuse a version of the container that is newer than they are, though nothing in it needs that.
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    onnx.helper.set_model_props(model, source.meta.metadata())
    return model


def _needs_older_exporter(source: Source, opset: int) -> bool:
    """Tells whether this is one of the two cases that torch.export cannot serve.

    It writes no opset below 18, and ONNX's converter cannot take its Splits lower. And with sizes left free, it works
    for many minutes on the formulas of timm's 'same' padding.
    """
    has_timm = any(isinstance(module, Timm) for module in source.network.modules())
    return opset < OPSET or (has_timm and not source.meta.is_fixed)


def _exported(source: Source, half: bool, opset: int, outputs: list[str]) -> Any:
    module, example = source.module(half)
    any_length = dict.fromkeys(INPUT_AXES, torch.export.Dim.DYNAMIC)
    with tracing("ONNX", f" Torch's older exporter may take it: try --opset {OPSET - 1}."):
        # Handed a module, torch.onnx would try further ways after a failure, and hide the first one's reason.
        program = torch.export.export(
            module, (example,), dynamic_shapes=None if source.meta.is_fixed else (any_length,), strict=False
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


def _traced(source: Source, half: bool, opset: int, outputs: list[str]) -> Any:
    """Uses torch's older exporter, which is deprecated."""
    import onnx

    module, example = source.module(half)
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
            dynamic_axes=None if source.meta.is_fixed else {INPUT: INPUT_AXES},
            dynamo=False,
        )
    return onnx.load_from_string(buffer.getvalue())


def _declare_shapes(graph: Any, source: Source) -> None:
    """Gives the free lengths YOLOv5's names, and states the number of columns."""
    input_lengths = graph.input[0].type.tensor_type.shape.dim
    output_lengths = graph.output[0].type.tensor_type.shape.dim
    output_lengths[2].dim_value = 5 + len(source.meta.names)
    if not source.meta.is_fixed:
        for axis, name in INPUT_AXES.items():
            input_lengths[axis].dim_param = name
        for axis, name in enumerate(OUTPUT_AXES):
            output_lengths[axis].dim_param = name
        del graph.value_info[:]  # its shapes are formulas in the exporter's own symbols


def _state_kernel_shapes(graph: Any) -> None:
    """Adds an optional attribute that OpenCV 4 needs, and that some releases of torch leave out."""
    import onnx

    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    for node in graph.node:
        is_stated = any(attribute.name == "kernel_shape" for attribute in node.attribute)
        if node.op_type in ("Conv", "ConvTranspose") and not is_stated and node.input[1] in shapes:
            node.attribute.append(onnx.helper.make_attribute("kernel_shape", shapes[node.input[1]][2:]))


def _reshape_for_unsqueeze(graph: Any) -> None:
    """Turns each Unsqueeze of several axes, which OpenCV 4 lacks, into a Reshape to its known shape."""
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
    """Removes the exporter's notes, whose stack traces hold this machine's paths."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):  # a branch or a loop's body
                _drop_notes(attribute.g)
