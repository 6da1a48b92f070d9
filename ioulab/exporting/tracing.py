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
from ioulab.exporting.graph import Deployed
from ioulab.models.network import Network

STDOUT = 1


@dataclass(frozen=True)
class Source:
    network: Network
    meta: ExportMeta
    device: torch.device

    def module(self, half: bool) -> tuple[Deployed, Tensor]:
        """Gives the module to export, and an input to trace it on."""
        meta = self.meta
        module = Deployed(self.network, meta.frame if meta.is_fixed else None, half).to(self.device).eval()
        width, height = meta.frame
        shape = (meta.batch_size, 3, height, width)
        if not meta.is_fixed:
            # torch.export fixes any length that is 1 in the example, be it the batch or a side of the coarsest map.
            shape = (2, 3, max(height, 2 * meta.stride), max(width, 2 * meta.stride))
        return module, torch.zeros(shape, dtype=torch.half if half else torch.float32, device=self.device)  # type: ignore[arg-type]


@contextlib.contextmanager
def tracing(kind: str, advice: str = "") -> Iterator[None]:
    """An exporter warns of whatever might go wrong. Whether it did is for the check of the written file to say."""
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
    """Drops a library's warnings, logs and prints."""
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
    """Drops what C++ code prints, which does not pass through `sys.stdout`."""
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        kept = os.dup(STDOUT)
        os.dup2(nowhere.fileno(), STDOUT)
        try:
            yield
        finally:
            os.dup2(kept, STDOUT)
            os.close(kept)
