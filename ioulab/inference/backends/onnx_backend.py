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
from ioulab.inference.backends.base import ExportBackend, warn_that_half_is_ignored
from ioulab.models.heads.export_layout import Shape
from ioulab.system.machine import cores

INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
FATAL_ONLY = 4  # whatever else it would log, it also raises
# Release 1.22 folds zero padding into a MaxPool, whose own padding is minus infinity. yolov3-tiny has that pair.
FAULTY_OPTIMISERS = ["Pad_Fusion"]


class OnnxBackend(ExportBackend):
    """Runs an ONNX file on the CPU or on CUDA."""

    max_parallel_batches = 8

    def __init__(self, path: Path, device: str | None, half: bool, threads: int | None = None) -> None:
        self.path = path
        self.runtime = runtimes.onnxruntime()
        self.threads = threads or cores()
        self.providers = self._providers(device)
        session = self._open(1)
        self.is_on_cpu = session.get_providers()[0] == CPU
        if self.is_on_cpu and device not in (None, "cpu"):
            raise IoULabError(
                f"--device {device}: ONNX Runtime could not start CUDA. It needs that GPU, its driver, and the "
                "versions of CUDA and cuDNN that this onnxruntime-gpu was built for. Or use --device cpu."
            )
        session.disable_fallback()  # or an error on the GPU would move the model to the CPU
        self.description = f"ONNX Runtime, {'cpu' if self.is_on_cpu else 'cuda'}"
        # Both sessions are opened now, as the file may be replaced before the second one is needed.
        parallel_batches = min(self.threads, self.max_parallel_batches) if self.is_on_cpu else 1
        self.serial_session = session
        self.parallel_session = self._open(parallel_batches) if parallel_batches > 1 else session

        inputs = session.get_inputs()
        output, *further_outputs = session.get_outputs()
        if len(inputs) != 1 or inputs[0].type not in INPUT_TYPES:
            raise not_a_detector(path, "its input is of another kind")
        self.input_name = inputs[0].name
        self.output_name = output.name
        self.dtype = INPUT_TYPES[inputs[0].type]
        metadata = session.get_modelmeta().custom_metadata_map
        super().__init__(path, ExportMeta.read(path, metadata, _shape_of(inputs[0]), _shape_of(output)))
        self.check_further_outputs([len(further.shape) for further in further_outputs])
        if half and self.dtype is np.float32:
            warn_that_half_is_ignored()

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
        _, _, gpu_index = (device or "").partition(":")
        return [(CUDA, {"device_id": int(gpu_index or 0)}), CPU]

    def _open(self, parallel_batches: int) -> Any:
        """Open a session for that many batches at once. Each calling thread works too, beside the shared pool."""
        options = self.runtime.SessionOptions()
        options.intra_op_num_threads = self.threads - parallel_batches + 1
        options.log_severity_level = FATAL_ONLY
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
        session = self.serial_session if self.this_thread.parallel_batches == 1 else self.parallel_session
        images = np.divide(pixels.transpose(0, 3, 1, 2), np.float32(255), order="C").astype(self.dtype, copy=False)
        return session.run([self.output_name], {self.input_name: images})[0]


def _shape_of(tensor: Any) -> Shape:
    return tuple(length if isinstance(length, int) else None for length in tensor.shape)
