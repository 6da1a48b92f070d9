"""ONNX files, in ONNX Runtime."""

import contextlib
import io
from pathlib import Path
from typing import Any

import numpy as np

from ioulab.checkpoints.metadata import ExportMeta, not_a_detector
from ioulab.errors import IoULabError, first_line
from ioulab.imaging.images import Pixels
from ioulab.inference.backends import runtimes
from ioulab.inference.backends.base import ExportBackend, note_fixed_precision
from ioulab.inference.backends.foreign import check_further_outputs
from ioulab.system.machine import cores

INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
FATAL_ONLY = 4  # whatever else it would log, it also raises
# Release 1.22 folds zero padding into a MaxPool, whose own padding is minus infinity. yolov3-tiny has that pair.
FAULTY_OPTIMISERS = ["Pad_Fusion"]


class OnnxBackend(ExportBackend):
    most_lanes = 8

    def __init__(self, path: Path, device: str | None, half: bool) -> None:
        self.path, self.runtime, self.threads = path, runtimes.onnxruntime(), cores()
        self.providers = self._providers(device)
        session = self._open(1)
        self.is_on_cpu = session.get_providers()[0] == CPU
        if self.is_on_cpu and device not in (None, "cpu"):
            raise IoULabError(
                f"--device {device}: ONNX Runtime could not start CUDA. It needs that card, its driver, and the "
                "versions of CUDA and cuDNN that this onnxruntime-gpu was built for. Or use --device cpu."
            )
        session.disable_fallback()  # or an error on the card would move it to the CPU
        # Both now: by the time that the second is needed, the file may have been replaced.
        lanes = min(self.threads, self.most_lanes) if self.is_on_cpu else 1
        self.alone, self.side_by_side = session, self._open(lanes) if lanes > 1 else session
        self.description = f"ONNX Runtime, {'cpu' if self.is_on_cpu else 'cuda'}"
        source = session.get_inputs()[0] if len(session.get_inputs()) == 1 else None
        output, *further = session.get_outputs()
        if source is None or source.type not in INPUT_TYPES or len(output.shape) != 3:
            raise not_a_detector(path, "its input or output is of another kind")
        check_further_outputs(path, [len(other.shape) for other in further])
        self.input, self.output, self.dtype = source.name, output.name, INPUT_TYPES[source.type]
        *shape, columns = (length if isinstance(length, int) else None for length in (*source.shape, output.shape[2]))
        super().__init__(path, ExportMeta.read(path, session.get_modelmeta().custom_metadata_map, shape, columns))
        note_fixed_precision(half and self.dtype is np.float32)

    def _providers(self, device: str | None) -> list[Any]:
        has_cuda = CUDA in self.runtime.get_available_providers()
        if device == "cpu" or (device is None and not has_cuda):
            return [CPU]
        if device == "mps":
            raise IoULabError("--device mps: ONNX files run on the CPU or on CUDA. Leave it out.")
        if not has_cuda:
            raise IoULabError(f"--device {device}: this ONNX Runtime has only the CPU. For CUDA, {runtimes.GPU_STEPS}")
        with contextlib.redirect_stdout(io.StringIO()):
            self.runtime.preload_dlls()  # pip puts CUDA and cuDNN where the system does not look for them
        return [(CUDA, {"device_id": int((device or "").partition(":")[2] or 0)}), CPU]

    def _open(self, lanes: int) -> Any:
        """Each lane's own thread works too, beside a pool that all lanes share."""
        options = self.runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads - lanes + 1, FATAL_ONLY
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or idle threads take cores from decoding
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # it prints a banner as it falls back to the CPU
                return self.runtime.InferenceSession(
                    str(self.path), options, self.providers, disabled_optimizers=FAULTY_OPTIMISERS
                )
        except Exception as error:  # noqa: BLE001, its errors share no base class
            reason = first_line(error).rpartition("failed:")[2].strip(" .")
            raise IoULabError(f"ONNX Runtime cannot open {self.path}: {reason}. Copy or export it again.") from None

    def run(self, pixels: Pixels) -> Any:
        session = self.alone if self.lanes == 1 else self.side_by_side
        images = np.divide(pixels.transpose(0, 3, 1, 2), np.float32(255), order="C").astype(self.dtype, copy=False)
        return session.run([self.output], {self.input: images})[0]
