"""Running torch's exporters, with nothing on the screen and one error if they fail."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ioulab.checkpoints.metadata import ExportMeta
from ioulab.errors import IoULabError, first_line
from ioulab.exporting.graph import ExportedNetwork
from ioulab.models.network import Network

STDOUT = 1


@dataclass(frozen=True)
class ModelToExport:
    """A network, what its exported files will say about it, and the device to trace it on."""

    network: Network
    meta: ExportMeta
    device: torch.device

    def module(self, half: bool) -> tuple[ExportedNetwork, Tensor]:
        """Return the module to export, and an input to trace it on."""
        meta = self.meta
        fixed_size = meta.frame if meta.is_fixed else None
        module = ExportedNetwork(self.network, fixed_size, half, meta.layout.IS_NMS_FREE).to(self.device).eval()
        width, height = meta.frame
        shape = (meta.batch_size, 3, height, width)
        if not meta.is_fixed:
            # torch.export fixes any length that is 1 in the example, be it the batch or a side of the coarsest map.
            shape = (2, 3, max(height, 2 * meta.stride), max(width, 2 * meta.stride))
        dtype = torch.half if half else torch.float32
        return module, torch.zeros(shape, dtype=dtype, device=self.device)  # type: ignore[arg-type]


@contextlib.contextmanager
def tracing(kind: str, advice: str = "") -> Iterator[None]:
    """Silence an exporter, and turn its failure into one error.

    Its warnings are only about what might go wrong. The check of the written file shows whether anything did.
    """
    try:
        with quiet(), torch.no_grad():
            yield
    except Exception as error:  # noqa: BLE001, a plugin's block can raise anything
        cause: BaseException = error
        while cause.__cause__:  # the outer errors only name the exporter's step
            cause = cause.__cause__
        raise IoULabError(f"the model cannot be written as {kind}: {first_line(cause).rstrip('.')}.{advice}") from None


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drop a library's warnings, logs and prints."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


@contextlib.contextmanager
def without_native_stdout() -> Iterator[None]:
    """Drop what C++ code prints, which does not pass through `sys.stdout`."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        kept = os.dup(STDOUT)
        os.dup2(nowhere.fileno(), STDOUT)
        try:
            yield
        finally:
            os.dup2(kept, STDOUT)
            os.close(kept)
