"""The loss family and the head go together: a hyp that names no family gets the one that suits the model.

The model is read late, so that a mistake in a hyp file is reported before NumPy or torch is imported.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ioulab.config.hyp import Hyp, check_hyp, read_hyp
from ioulab.config.options.training import RunOptions
from ioulab.utils.families import default_family


def read_hyp_for_model(path: Path | Mapping[str, Any] | None, options: RunOptions) -> Hyp:
    """Read a hyp file with the command's flags. The command's model is read only if the file names no family."""
    check_hyp(path, options.hyp_flags())
    return read_hyp(path, options.hyp_flags(), lambda: default_family(has_anchors=not _is_anchor_free(options)))


def _is_anchor_free(options: RunOptions) -> bool:
    return _has_anchor_free_yaml(options.cfg) or _has_anchor_free_head(options.weights)


def _has_anchor_free_yaml(cfg: Path | None) -> bool:
    if cfg is None:
        return False
    from ioulab.models.spec import read_model_spec

    return read_model_spec(cfg).is_anchor_free


def _has_anchor_free_head(weights: Path | None) -> bool:
    if weights is None:
        return False
    from ioulab.checkpoints.checkpoint import read_checkpoint_dict, stored_head
    from ioulab.models.heads.registry import head_kind

    return not head_kind(stored_head(read_checkpoint_dict(weights)), weights).has_anchors
