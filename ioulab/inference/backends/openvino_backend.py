"""OpenVINO's models. It takes the pixels as they are, and of our own exports only what passes is decoded."""

import threading
from pathlib import Path
from typing import Any

import numpy as np

from ioulab.checkpoints.metadata import ExportMeta, not_a_detector
from ioulab.errors import IoULabError
from ioulab.imaging.images import Pixels
from ioulab.inference.backends import runtimes
from ioulab.inference.backends.base import ExportBackend, note_fixed_precision
from ioulab.inference.backends.foreign import check_further_outputs
from ioulab.system.machine import cores
from ioulab.system.yaml_files import read_yaml
from ioulab.utils.boxes import Floats

LOGITS = "logits{}"  # the name of each level's tensor before the decode
CHANNELS_LAST = (0, 2, 3, 1)
METADATA = "framework"  # the section that holds an ONNX file's own


class OpenVinoBackend(ExportBackend):
    most_lanes = 8

    def __init__(self, path: Path, device: str | None, half: bool, skips_decode: bool = True) -> None:
        if device not in (None, "cpu"):
            raise IoULabError(f"--device {device}: OpenVINO's models run on the CPU here. Leave it out.")
        self.runtime, self.threads, self.description = runtimes.openvino(), cores(), "OpenVINO, cpu"
        self.core, xml = self.runtime.Core(), _xml_of(path)
        self.core.set_property({"ENABLE_MMAP": False})  # Windows cannot move or replace a file that is mapped
        try:
            model = self.core.read_model(xml)
        except RuntimeError:
            raise IoULabError(
                f"OpenVINO cannot open {xml} and the .bin beside it. Copy or export both again."
            ) from None
        if len(model.inputs) != 1 or len(output := model.output(0).partial_shape) != 3:
            raise not_a_detector(path, "its input or output is of another kind")
        check_further_outputs(path, [len(other.partial_shape) for other in model.outputs[1:]])
        *shape, columns = (
            side.get_length() if side.is_static else None for side in (*model.input(0).partial_shape, output[2])
        )
        super().__init__(path, ExportMeta.read(path, _metadata(model, xml), shape, columns))
        levels = self._logits(model) if skips_decode else []
        self.is_cut = bool(levels)
        self.model = self._taking_pixels(self.runtime.Model(levels or model.outputs[:1], model.get_parameters()))
        self.precision = (
            "bf16" if half and "BF16" in self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") else "f32"
        )
        note_fixed_precision(half and self.precision == "f32")
        self._compiled: dict[int, Any] = {}  # by the number of lanes
        self._lock = threading.Lock()

    def _logits(self, model: Any) -> list[Any]:
        """Each level's; none where the file does not name them."""
        names = (
            [LOGITS.format(level) for level in range(len(self.meta.head_spec.strides))] if self.meta.head_spec else []
        )
        tensors = {name: output for node in model.get_ops() for output in node.outputs() for name in output.names}
        if not all(name in tensors for name in names):
            return []
        if not self.meta.is_fixed:
            return [tensors[name] for name in names]
        # It computes with the channels last. At a fixed size, asking for that order spares it a copy.
        return [self.runtime.opset13.transpose(tensors[name], np.array(CHANNELS_LAST)).output(0) for name in names]

    def _taking_pixels(self, model: Any) -> Any:
        runtime = self.runtime
        steps = runtime.preprocess.PrePostProcessor(model)
        steps.input().tensor().set_element_type(runtime.Type.u8).set_layout(runtime.Layout("NHWC"))
        steps.input().model().set_layout(runtime.Layout("NCHW"))
        steps.input().preprocess().convert_element_type(runtime.Type.f32).scale(255.0)
        return steps.build()

    def _compile(self, lanes: int) -> Any:
        # Left alone it picks bfloat16 where the CPU has it, and pins its threads to cores that decoding also needs.
        settings = {"INFERENCE_PRECISION_HINT": self.precision, "ENABLE_CPU_PINNING": False}
        settings |= {
            "NUM_STREAMS": str(lanes),
            "INFERENCE_NUM_THREADS": self.threads,
            "ENABLE_HYPER_THREADING": lanes > 1,
        }
        return self.core.compile_model(self.model, "CPU", settings)

    def run(self, pixels: Pixels) -> Any:
        """What it gives is overwritten by this thread's next call."""
        if not hasattr(self.own_thread, "request"):
            with self._lock:
                if self.lanes not in self._compiled:
                    self._compiled[self.lanes] = self._compile(self.lanes)
                self.own_thread.request = self._compiled[self.lanes].create_infer_request()
        outputs = self.own_thread.request.infer(pixels, share_inputs=True, share_outputs=True).to_tuple()
        if not self.is_cut:
            return outputs[0]
        levels = outputs if self.meta.is_fixed else [logits.transpose(CHANNELS_LAST) for logits in outputs]
        return list(zip(*levels, strict=True))

    def outputs(self, raw: Any, confidence: float) -> list[Floats]:
        if not self.is_cut:
            return list(raw)
        return [self.layout.decode_logits(levels, confidence) for levels in raw]


def _xml_of(path: Path) -> Path:
    found = sorted(path.glob("*.xml")) if path.is_dir() else [path]
    if len(found) != 1:
        raise IoULabError(
            f"{path} holds {len(found)} .xml files. Give a .pt or .onnx file, or an OpenVINO model's .xml."
        )
    return found[0]


def _metadata(model: Any, xml: Path) -> dict[str, Any]:
    """The model's own, or else that of the yaml file which YOLOv5 puts beside it."""
    if model.has_rt_info([METADATA, "names"]):
        return dict(model.get_rt_info([METADATA]).value)
    return read_yaml(xml.with_suffix(".yaml")).values if xml.with_suffix(".yaml").is_file() else {}
