"""From a network to an ONNX model."""

import io
from typing import Any

import torch

from ioulab.exporting.tracing import Source, tracing, without_native_stdout
from ioulab.inference.openvino_backend import LOGITS

INPUT, OUTPUT = "images", "output0"
INPUT_AXES = {0: "batch", 2: "height", 3: "width"}
OUTPUT_AXES = ("batch", "anchors")
OPSET = 18  # the default, and the lowest that torch.export's exporter writes


def onnx_model(source: Source, half: bool, opset: int | None) -> Any:
    """Gives a model with one output. Inside it, each level's tensor before the decode is named `logits<N>`."""
    import onnx

    opset = opset or OPSET
    outputs = [OUTPUT, *(LOGITS.format(level) for level in range(len(source.network.head.levels)))]
    model = (_exported if opset >= OPSET else _traced)(source, half, opset, outputs)
    del model.graph.output[1:]
    _declare_shapes(model.graph, source)
    _drop_notes(model.graph)
    # Runtimes refuse a version of the container that is newer than they are, though nothing in it needs that.
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    onnx.helper.set_model_props(model, source.card.metadata())
    return model


def _exported(source: Source, half: bool, opset: int, outputs: list[str]) -> Any:
    module, example = source.module(half)
    any_length = dict.fromkeys(INPUT_AXES, torch.export.Dim.DYNAMIC)
    with tracing("ONNX", f" Torch's older exporter may take it: try --opset {OPSET - 1}."):
        # Handed a module, torch.onnx would try further ways after a failure, and hide the first one's reason.
        program = torch.export.export(
            module, (example,), dynamic_shapes=None if source.card.is_fixed else (any_length,), strict=False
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
    """Uses torch's deprecated exporter, for older opsets: ONNX's converter cannot take a Split below opset 18."""
    import onnx

    module, example = source.module(half)
    buffer = io.BytesIO()
    # On a failure it prints its whole graph, and it has no setting against that.
    with tracing(f"ONNX of opset {opset}", f" Leave --opset out, for opset {OPSET}."), without_native_stdout():
        torch.onnx.export(
            module,
            (example,),
            buffer,  # type: ignore[arg-type]
            input_names=[INPUT],
            output_names=outputs,
            opset_version=opset,
            dynamic_axes=None if source.card.is_fixed else {INPUT: INPUT_AXES},
            dynamo=False,
        )
    return onnx.load_from_string(buffer.getvalue())


def _declare_shapes(graph: Any, source: Source) -> None:
    """Gives the free lengths YOLOv5's names, and states the number of columns."""
    input_lengths = graph.input[0].type.tensor_type.shape.dim
    output_lengths = graph.output[0].type.tensor_type.shape.dim
    output_lengths[2].dim_value = 5 + len(source.card.names)
    if not source.card.is_fixed:
        for axis, name in INPUT_AXES.items():
            input_lengths[axis].dim_param = name
        for axis, name in enumerate(OUTPUT_AXES):
            output_lengths[axis].dim_param = name
        del graph.value_info[:]  # its shapes are formulas in the exporter's own symbols


def _drop_notes(graph: Any) -> None:
    """Removes the exporter's notes, whose stack traces hold this machine's paths."""
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):  # a branch or a loop's body
                _drop_notes(attribute.g)
