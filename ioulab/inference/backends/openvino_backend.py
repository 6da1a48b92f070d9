"""OpenVINO's models, on the CPU."""

import threading
from pathlib import Path
from typing import Any

import numpy as np

from ioulab.checkpoints.metadata import ExportMeta, not_a_detector
from ioulab.errors import IoULabError
from ioulab.imaging.images import Pixels
from ioulab.inference.backends import runtimes
from ioulab.inference.backends.base import ExportBackend, warn_that_half_is_ignored
from ioulab.models.heads.export_layout import CuttableLayout, Shape
from ioulab.system.machine import cores
from ioulab.system.yaml_files import read_yaml
from ioulab.utils.boxes import Floats

CHANNELS_LAST = (0, 2, 3, 1)
METADATA = "framework"  # the section in which OpenVINO keeps an ONNX file's metadata


class OpenVinoBackend(ExportBackend):
    """Runs an OpenVINO model.

    If the layout is a `CuttableLayout`, the graph is cut before its decode, and only likely slots are decoded.
    """

    max_parallel_batches = 8

    def __init__(
        self, path: Path, device: str | None, half: bool, may_cut: bool = True, threads: int | None = None
    ) -> None:
        if device not in (None, "cpu"):
            raise IoULabError(f"--device {device}: OpenVINO's models run on the CPU here. Leave it out.")
        self.runtime = runtimes.openvino()
        self.threads = threads or cores()
        self.description = "OpenVINO, cpu"
        xml = _xml_of(path)
        self.core = self.runtime.Core()
        self.core.set_property({"ENABLE_MMAP": False})  # Windows cannot move or replace a file that is mapped
        try:
            model = self.core.read_model(xml)
        except RuntimeError:
            raise IoULabError(
                f"OpenVINO cannot open {xml} and the .bin beside it. Copy or export both again."
            ) from None
        if len(model.inputs) != 1:
            raise not_a_detector(path, "its input is of another kind")
        output, *further_outputs = model.outputs
        meta = ExportMeta.read(path, _metadata(model, xml), _shape_of(model.input(0)), _shape_of(output))
        super().__init__(path, meta)
        self.check_further_outputs([len(further.partial_shape) for further in further_outputs])

        logits = self._logits(model) if may_cut else []
        self.is_cut = bool(logits)
        self.model = self._taking_pixels(self.runtime.Model(logits or [output], model.get_parameters()))
        self.precision = "f32"
        if half and "BF16" in self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            self.precision = "bf16"
        elif half:
            warn_that_half_is_ignored()
        self._compiled: dict[int, Any] = {}  # by the number of parallel batches
        self._lock = threading.Lock()

    def _logits(self, model: Any) -> list[Any]:
        """Return the tensors at which to cut the graph, or none if it cannot be cut."""
        if not isinstance(self.layout, CuttableLayout):
            return []
        names = self.layout.logit_names
        tensors = {name: output for node in model.get_ops() for output in node.outputs() for name in output.names}
        if not all(name in tensors for name in names):
            return []
        if not self.meta.is_fixed:
            return [tensors[name] for name in names]
        # OpenVINO computes with the channels last. At a fixed size, asking for that order saves a copy.
        return [self.runtime.opset13.transpose(tensors[name], np.array(CHANNELS_LAST)).output(0) for name in names]

    def _taking_pixels(self, model: Any) -> Any:
        """Return the model with the conversion from (batch, height, width, 3) uint8 built in."""
        runtime = self.runtime
        steps = runtime.preprocess.PrePostProcessor(model)
        steps.input().tensor().set_element_type(runtime.Type.u8).set_layout(runtime.Layout("NHWC"))
        steps.input().model().set_layout(runtime.Layout("NCHW"))
        steps.input().preprocess().convert_element_type(runtime.Type.f32).scale(255.0)
        return steps.build()

    def _compile(self, parallel_batches: int) -> Any:
        settings = {
            "INFERENCE_PRECISION_HINT": self.precision,  # by default it picks bfloat16 where the CPU has it
            "ENABLE_CPU_PINNING": False,  # decoding images needs the same cores
            "NUM_STREAMS": str(parallel_batches),
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_HYPER_THREADING": parallel_batches > 1,
        }
        return self.core.compile_model(self.model, "CPU", settings)

    def _request(self) -> Any:
        """Return this thread's inference request. The model is compiled when it is first needed."""
        if self.this_thread.request is None:
            parallel_batches = self.this_thread.parallel_batches
            with self._lock:
                if parallel_batches not in self._compiled:
                    self._compiled[parallel_batches] = self._compile(parallel_batches)
                self.this_thread.request = self._compiled[parallel_batches].create_infer_request()
        return self.this_thread.request

    def run(self, pixels: Pixels) -> Any:
        """Run a batch. This thread's next call overwrites the arrays that are returned."""
        outputs = self._request().infer(pixels, share_inputs=True, share_outputs=True).to_tuple()
        if not self.is_cut:
            return outputs[0]
        levels = outputs if self.meta.is_fixed else [logits.transpose(CHANNELS_LAST) for logits in outputs]
        return list(zip(*levels, strict=True))

    def outputs(self, raw: Any, confidence: float) -> list[Floats]:
        if not self.is_cut:
            return list(raw)
        assert isinstance(self.layout, CuttableLayout)
        return [self.layout.decode_logits(levels, confidence) for levels in raw]


def _shape_of(tensor: Any) -> Shape:
    return tuple(length.get_length() if length.is_static else None for length in tensor.partial_shape)


def _xml_of(path: Path) -> Path:
    found = sorted(path.glob("*.xml")) if path.is_dir() else [path]
    if len(found) != 1:
        raise IoULabError(
            f"{path} holds {len(found)} .xml files. Give a .pt or .onnx file, or an OpenVINO model's .xml."
        )
    return found[0]


def _metadata(model: Any, xml: Path) -> dict[str, Any]:
    """Return the model's own metadata, or else that of the yaml file which YOLOv5 or Ultralytics puts beside it."""
    if model.has_rt_info([METADATA, "names"]):
        return dict(model.get_rt_info([METADATA]).value)
    for yaml_file in (xml.with_suffix(".yaml"), xml.with_name("metadata.yaml")):
        if yaml_file.is_file():
            return read_yaml(yaml_file).values
    return {}
