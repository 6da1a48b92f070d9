"""A user's own box losses and blocks. A plugin runs only when its user names it, never because a checkpoint does."""

from __future__ import annotations

import importlib.util
import inspect
import logging
import math
import sys
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ioulab.errors import IoULabError, first_line
from ioulab.system.files import unique_names
from ioulab.system.imports import local_imports
from ioulab.utils.box_loss_names import parse_mix
from ioulab.utils.iou import BOX_LOSSES, BoxLossSpec, Pairs

if TYPE_CHECKING:
    from torch import Tensor

    from ioulab.models.spec import ModelSpec
    from ioulab.utils.loss_settings import LossSettings

log = logging.getLogger(__name__)
PLUGIN_PREFIX = "ioulab_plugin_"  # starts the name of each plugin's module
# Each new box loss is tried on these pairs of a prediction and a target.
SAMPLE_PAIRS = {
    "overlapping": ([100, 100, 210, 210], [150, 150, 230, 220]),
    "disjoint": ([0, 0, 40, 20], [60, 30, 80, 90]),
    "nested": ([40, 45, 60, 55], [20, 35, 80, 65]),
    "identical": ([10, 10, 50, 90], [10, 10, 50, 90]),
    "shifted": ([22, 34, 62, 114], [10, 10, 50, 90]),  # the identical pair's target, missed by a third
    "tiny": ([5, 5, 5.01, 5.01], [4, 4, 9, 8]),
    "moved": ([356, 228, 466, 338], [406, 278, 486, 348]),  # the overlapping pair, elsewhere in the image
}


@dataclass
class _Effects:
    """Holds what running a plugin has done, which its source may not show."""

    modules: set[str] = field(default_factory=set)  # that it imported, perhaps through importlib
    defining_files: set[str] = field(default_factory=set)  # of the losses and blocks that it registered


_EFFECTS: defaultdict[Path, _Effects] = defaultdict(_Effects)  # by the plugin's file
_REGISTERED: list[str] = []  # the defining file of each loss and block, in the order of their registration


def register_box_loss(loss: Any = None, *, name: str | None = None) -> Any:
    """Register a box loss, as a decorator. Its name, in lower case, becomes a `box_loss` of hyp files.

    The loss is a function from two (n, 4) pixel xyxy tensors to (n,) losses, or a class whose instances are called so.
    """
    if loss is None:
        return partial(register_box_loss, name=name)
    name = (name or loss.__name__).lower()
    if not name.isidentifier() or (name in BOX_LOSSES and not BOX_LOSSES[name].plugin):
        raise IoULabError(f"a box loss cannot be called '{name}'. Choose one word that no built-in loss has.")
    _check_on_samples(_as_function(loss), name)
    function = _as_function(loss)  # a new instance, in which the samples have left no state
    BOX_LOSSES[name] = BoxLossSpec(partial(_apply, function), plugin=_defining_file(loss))
    _REGISTERED.append(_defining_file(loss))
    return loss


def register_block(block: Any = None, *, has_width: bool = False, repeats_inside: bool = False) -> Any:
    """Register an nn.Module class, as a decorator. Its name becomes a module of model yamls.

    The block is built with its input's channel count and then the layer's arguments. With `has_width`, the first of
    the layer's arguments is scaled by width_multiple. With `repeats_inside`, the block is built once, and is given the
    layer's number of repeats after that first argument.
    """
    if block is None:
        return partial(register_block, has_width=has_width, repeats_inside=repeats_inside)
    from ioulab.models.registry import BLOCKS, RESERVED_NAMES, BlockSpec
    from ioulab.models.spec import HEAD

    name = block.__name__
    if name == HEAD or name in RESERVED_NAMES:
        raise IoULabError(f"a block cannot be called {name}, as a built-in one is. Rename the class.")
    BLOCKS[name] = BlockSpec(block, has_width=has_width, repeats_inside=repeats_inside, plugin=_defining_file(block))
    _REGISTERED.append(_defining_file(block))
    return block


def _as_function(loss: Any) -> Any:
    return loss() if inspect.isclass(loss) else loss


def _apply(function: Any, pairs: Pairs) -> Tensor:
    if not pairs.iou.numel():  # a batch with no objects, which a plugin need not think of
        return pairs.iou
    if hasattr(function, "to"):
        function = function.to(pairs.pred.device)
    loss: Tensor = function(pairs.pred, pairs.target)
    return loss


def _defining_file(definition: Any) -> str:
    return Path(getattr(inspect.getmodule(definition), "__file__", None) or "your program").name


def _check_on_samples(function: Any, name: str) -> None:
    """Refuse a loss whose shape, values or gradients could not train a network."""
    import torch

    pred, target = torch.tensor(list(SAMPLE_PAIRS.values()), dtype=torch.float32).unbind(1)
    with torch.enable_grad():
        loss = function(pred.requires_grad_(), target)
        if not isinstance(loss, torch.Tensor) or loss.shape != pred.shape[:1]:
            given = tuple(loss.shape) if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise IoULabError(f"'{name}' must return one loss per pair, of shape ({len(pred)},) here, not {given}.")
        if not loss.requires_grad:
            raise IoULabError(f"'{name}' has no gradient. Compute it from the prediction with torch operations.")
        (gradients,) = torch.autograd.grad(loss.sum(), pred)
    for case, value, gradient in zip(SAMPLE_PAIRS, loss, gradients, strict=True):
        if not (value.isfinite() and gradient.isfinite().all()):
            part = "gradient" if value.isfinite() else "value"
            raise IoULabError(f"the {part} of '{name}' is not finite for {case} boxes. Guard its divisions and roots.")
    _check_direction(dict(zip(SAMPLE_PAIRS, loss.tolist(), strict=True)), name)


def _check_direction(losses: dict[str, float], name: str) -> None:
    """Refuse a loss that rewards a worse box, and point out one that depends on where the pair lies."""
    if losses["identical"] > losses["shifted"]:
        raise IoULabError(
            f"'{name}' gives {losses['identical']:.3g} for a perfect box and {losses['shifted']:.3g} for a shifted "
            "one, so training would push boxes away. Return a loss, such as 1 - IoU, and not the IoU."
        )
    if not math.isclose(losses["overlapping"], losses["moved"], rel_tol=1e-3, abs_tol=1e-5):
        log.warning(
            "Moving both boxes together changes the value of '%s', from %.4g to %.4g. "
            "Check that it reads each box as the corners x1, y1, x2, y2, and not as a centre and a size.",
            name,
            losses["overlapping"],
            losses["moved"],
        )


def load_plugins(paths: Iterable[Path], afresh: bool = False) -> None:
    """Run each plugin file once. `afresh` runs it again, so that a loss keeps no state from an earlier run."""
    for path in paths:
        spec = importlib.util.spec_from_file_location(PLUGIN_PREFIX + path.stem, path)
        if spec is None or spec.loader is None or not path.is_file():
            raise IoULabError(f"--plugin {path}: no such Python file.")
        is_loaded = getattr(sys.modules.get(spec.name), "__file__", None) == spec.origin
        if is_loaded and not afresh:
            continue
        module = importlib.util.module_from_spec(spec)
        sys.modules[spec.name] = module
        folder = str(path.absolute().parent)
        if folder not in sys.path:
            sys.path.append(folder)  # for the modules beside the plugin; last, so that they hide no others
        modules_before = set(sys.modules)
        registered_before = len(_REGISTERED)
        try:
            spec.loader.exec_module(module)
        except Exception as error:  # noqa: BLE001, a plugin can raise anything
            del sys.modules[spec.name]
            raise IoULabError(f"{path}, {_describe_failure(error, spec.origin)}") from None
        effects = _EFFECTS[path.resolve()]
        effects.modules |= sys.modules.keys() - modules_before
        effects.defining_files.update(_REGISTERED[registered_before:])


def _describe_failure(error: Exception, file: str | None) -> str:
    """Return the line of the plugin's file that failed, and the error."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    line = frames[-1].lineno if frames else getattr(error, "lineno", 1)  # a SyntaxError has no frame in the file
    error_type = "" if isinstance(error, IoULabError) else f"{type(error).__name__}: "
    return f"line {line}: {error_type}{first_line(error)}"


def loss_plugins(settings: LossSettings) -> list[str]:
    """Return the names of the files that define the box losses which those settings use."""
    files = [BOX_LOSSES[name].plugin for written in settings.box_losses_in_use for name in parse_mix(written)]
    return [file for file in files if file]


def block_plugins(model: ModelSpec) -> list[str]:
    """Return the names of the files that define the blocks which that model uses."""
    from ioulab.models.registry import plugin_blocks

    return [file for _, file in plugin_blocks(model)]


def plugin_sources(plugins: Sequence[Path], used: Collection[str] | None = None) -> dict[str, Path]:
    """Return the files of loaded plugins and of the local modules that they import, by name.

    With `used`, a plugin is left out if it registers losses or blocks, and none of them is defined in a file of those
    names. A plugin that registers none can only be meant to change every run.
    """
    sources: dict[str, Path] = {}
    for plugin, name in zip(plugins, unique_names([plugin.name for plugin in plugins]), strict=True):
        effects = _EFFECTS[plugin.resolve()]
        files = {name: plugin} | local_imports(plugin, effects.modules)
        defining_files = effects.defining_files | {path.name for path in files.values()}
        if used is None or not effects.defining_files or not defining_files.isdisjoint(used):
            sources |= files
    return sources


def check_defined_in_files(used: Sequence[str], plugins: Sequence[Path]) -> None:
    """Refuse a loss or a block that the caller's own program defines, as a study's processes do not run that."""
    own_program = _defining_file(sys.modules["__main__"])
    is_in_own_program = own_program in used and own_program not in [path.name for path in plugins]
    if is_in_own_program or (used and not plugins):
        source = own_program if is_in_own_program else used[0]
        raise IoULabError(
            f"each run of a study loads its plugins anew. Move those of {source} to a file, and give it as plugin."
        )
