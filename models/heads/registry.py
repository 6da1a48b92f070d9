"""The kinds of head, by the name that a loss family asks for and that a checkpoint or an export stores."""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ioulab.errors import IoULabError
from ioulab.models.heads.anchor_layout import AnchorLayout
from ioulab.models.heads.export_layout import ExportLayout

if TYPE_CHECKING:
    from ioulab.models.heads.base import Head


@dataclass(frozen=True)
class HeadKind:
    """A head's module, and the layout of its exports. The module is imported late, as an export runs without torch."""

    module: str
    export_layout: type[ExportLayout]

    def module_class(self) -> "type[Head]":
        """Import the head's class."""
        head_class: type[Head] = pkgutil.resolve_name(f"ioulab.models.heads.{self.module}")
        return head_class


HEADS = {
    "v3": HeadKind("anchor:AnchorHead", AnchorLayout),
    "v5": HeadKind("anchor:AnchorHead", AnchorLayout),
}


def head_kind(name: str) -> HeadKind:
    """Look up a head by the name that a file gives."""
    if name not in HEADS:
        raise IoULabError(f"this release of IoULab has no head called '{name}'. Upgrade it")
    return HEADS[name]
