"""A user's own box losses and blocks. A plugin runs only when its user names it, never because a checkpoint does."""

from __future__ import annotations

import importlib.util
import inspect
import sys
import traceback
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ioulab.config.hyp import KEYS, LEFTOVER_KEYS
from ioulab.config.options.training import CompareOptions, TrainOptions
from ioulab.errors import IoULabError
from ioulab.schema import entries
from ioulab.system.files import unique_names
from ioulab.system.imports import local_imports
from ioulab.utils.box_loss_names import parse_mix, plugin_value
from ioulab.utils.iou import BOX_LOSSES, MODIFIERS, BoxLossSpec
from ioulab.utils.plugin_loss import PluginLoss, describe_error

if TYPE_CHECKING:
    from ioulab.models.spec import ModelSpec
    from ioulab.utils.loss_settings import LossSettings

PLUGIN_PREFIX = "ioulab_plugin_"  # starts the name of each plugin's module
PLUGIN_MODIFIERS = ("inner", "focaler")  # alpha_ needs a loss's separate terms
HYP_TYPES = (bool, int, float, str)  # bool comes first, as True is also an int


@dataclass
class _Effects:
    """Holds what running a plugin has done, which its source may not show."""

    modules: set[str] = field(default_factory=set)  # that it imported, perhaps through importlib
    defining_files: set[str] = field(default_factory=set)  # of the losses and blocks that it registered


_EFFECTS: defaultdict[Path, _Effects] = defaultdict(_Effects)  # by the plugin's file
_REGISTERED: list[str] = []  # the defining file of each loss and block, in the order of their registration


def register_box_loss(
    loss: Any = None, *, name: str | None = None, hyp: Mapping[str, Any] = {}, takes_prefixes: bool = False
) -> Any:
    """Register a box loss, as a decorator. Its name, in lower case, becomes a `box_loss` of hyp files.

    The loss is a function from two (n, 4) pixel xyxy tensors to (n,) losses, or a class whose instances are called so.
    `hyp` gives the loss's own hyp keys, with their defaults. The function, or the class, is called with them as
    keywords. `takes_prefixes` says that the loss is 1 - IoU plus a penalty, so that inner_ and focaler_ apply to it.
    """
    if loss is None:
        return partial(register_box_loss, name=name, hyp=hyp, takes_prefixes=takes_prefixes)
    name = (name or loss.__name__).lower()
    if not name.isidentifier() or (name in BOX_LOSSES and not BOX_LOSSES[name].plugin):
        raise IoULabError(f"a box loss cannot be called '{name}'. Choose one word that no built-in loss has.")
    formula = PluginLoss(name, loss, _checked_defaults(hyp))
    BOX_LOSSES[name] = BoxLossSpec(
        formula, constants=tuple(formula.defaults), plugin=_defining_file(loss), plugin_loss=formula
    )
    if takes_prefixes:
        BOX_LOSSES.update({f"{prefix}_{name}": MODIFIERS[prefix].spec_for(name) for prefix in PLUGIN_MODIFIERS})
    _REGISTERED.append(_defining_file(loss))
    return loss


def _checked_defaults(hyp: object) -> dict[str, Any]:
    """Return the hyp keys that a loss declares, with their defaults as plain values."""
    if not isinstance(hyp, Mapping):
        raise IoULabError("hyp gives each key with its default, as in hyp={'my_alpha': 0.5}.")
    # A study's arms and a run's records hold options and hyp keys side by side.
    options = [entry.key for command in (TrainOptions, CompareOptions) for entry in entries(command)]
    defaults = {}
    for key, default in hyp.items():
        if not isinstance(key, str) or not key.isidentifier():
            raise IoULabError(f"a hyp key cannot be called {key!r}. Name it as the loss's parameter is named.")
        if key in (*KEYS, *LEFTOVER_KEYS, *options):
            raise IoULabError(f"'{key}' is a built-in hyp key or option. Give yours another name, such as 'my_{key}'.")
        value_type = next((known for known in HYP_TYPES if isinstance(default, known)), None)
        if value_type is None:
            raise IoULabError(f"the default of '{key}' must be a number, True, False or text, not {default!r}.")
        defaults[key] = plugin_value(key, default, value_type)
    return defaults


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


def _defining_file(definition: Any) -> str:
    return Path(getattr(inspect.getmodule(definition), "__file__", None) or "your program").name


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
    return f"line {line}: {describe_error(error)}"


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
