"""Reading study format 1, of release 0.2.0. Its runs stay where they are, and are found by the keys that it gave."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ioulab.plugins import PLUGIN_PREFIX, block_plugins, loss_plugins
from ioulab.system.files import files_digest
from ioulab.training.spec import RunSpec, digest_of

DECIDING = (
    "epochs",
    "imgsz",
    "tile",
    "batch_size",
    "patience",
    "rect",
    "multi_scale",
    "noautoanchor",
    "precision",
    "compile",
    "threads",
    "frozen_rows",
)


def machine_settings(automatic: dict[str, Any]) -> dict[str, Any]:
    """Turn a record's `automatic` into the settings that its runs had."""
    return {"cache": "ram"} | automatic | {"compile": automatic["compile"] == "on"}


def run_key(spec: RunSpec, has_cfg: bool, *more: object) -> str:
    """Return the key that format 1 gave this run. `has_cfg` tells whether the command gave --cfg."""
    settings = spec.settings
    stored = settings.to_dict()
    deciding = {key: stored[key] for key in DECIDING} | {
        "device": settings.device.partition(":")[0],
        "renders_on_device": settings.cache == "device",
        "validations": settings.patience and [settings.noval, settings.val_period],
        "blocks": _plugins_digest(spec.plugins, block_plugins(spec.model)),
    }
    if settings.spares_pretrained:  # no run of format 1 did, so none of them may answer to this key
        deciding["spares_pretrained"] = True
    if settings.fraction < 1:
        deciding["fraction"] = settings.fraction
    inputs = digest_of(spec.digests.dataset, spec.model.document if has_cfg else None, spec.digests.weights)
    losses = _plugins_digest(spec.plugins, loss_plugins(spec.hyp.loss))
    return digest_of(digest_of(inputs, deciding), losses, spec.hyp.to_dict(), settings.seed, *more)


def _plugins_digest(plugins: Sequence[Path], used: Sequence[str]) -> str:
    """Return format 1's digest of the `used` plugins, and of the imported modules that lie directly beside them."""
    if not used:
        return ""
    folders = {path.resolve().parent for path in plugins}
    helpers = set()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None)
        is_own_program = name in ("__main__", "__mp_main__") or name.startswith(PLUGIN_PREFIX)
        if isinstance(file, str) and not is_own_program and "site-packages" not in file:
            helpers.add(Path(file).resolve())
    beside = [path for path in helpers if path.parent in folders and path.is_file()]
    return files_digest([path for path in plugins if path.name in used] + sorted(beside))
