"""Reading study format 1, of release 0.2.0. Its runs stay where they are, and are found by the keys that it gave."""

from typing import Any

from ioulab.plugins import block_plugins, loss_plugins, plugins_digest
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
    return {"cache": "ram", "spares_pretrained": False} | automatic | {"compile": automatic["compile"] == "on"}


def run_key(spec: RunSpec, has_cfg: bool, *more: object) -> str:
    """Return the key that format 1 gave this run. `has_cfg` tells whether the command gave --cfg."""
    settings = spec.settings
    stored = settings.to_dict()
    deciding = {key: stored[key] for key in DECIDING} | {
        "device": settings.device.partition(":")[0],
        "renders_on_device": settings.cache == "device",
        "validations": settings.patience and [settings.noval, settings.val_period],
        "blocks": plugins_digest(spec.plugins, block_plugins(spec.model)),
    }
    if settings.spares_pretrained:  # no run of format 1 did, so none of them may answer to this key
        deciding["spares_pretrained"] = True
    inputs = digest_of(spec.digests.dataset, spec.model.document if has_cfg else None, spec.digests.weights)
    losses = plugins_digest(spec.plugins, loss_plugins(spec.hyp.loss))
    return digest_of(digest_of(inputs, deciding), losses, spec.hyp.to_dict(), settings.seed, *more)
