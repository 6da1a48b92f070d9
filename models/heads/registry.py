"""The kinds of head, by the name that a loss family asks for and that a checkpoint or an export stores."""

import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ioulab.errors import IoULabError
from ioulab.models.heads.anchor_free_layout import DetectionsLayout, SlotsLastLayout
from ioulab.models.heads.anchor_layout import AnchorLayout
from ioulab.models.heads.export_layout import ExportLayout

if TYPE_CHECKING:
    from ioulab.models.heads.base import Head


@dataclass(frozen=True)
class HeadKind:
    """A head's module, and the layout of its exports. The module is imported late, as an export runs without torch."""

    module: str  # the head's class, as "package.module:Class"
    export_layout: type[ExportLayout]
    has_anchors: bool = True  # if not, the head has one slot in each cell, and the yaml's anchors are not used
    nms_free_layout: type[ExportLayout] | None = None  # of its one-to-one branch, if it can have one

    def layout_class(self, nms_free: bool) -> type[ExportLayout]:
        """Return the layout of an export of the usual branch, or of the one-to-one branch."""
        return self.nms_free_layout if nms_free and self.nms_free_layout else self.export_layout

    def module_class(self) -> "type[Head]":
        """Import the head's class."""
        head_class: type[Head] = pkgutil.resolve_name(self.module)
        return head_class


HEADS = {
    "v3": HeadKind("ioulab.models.heads.anchor:AnchorHead", AnchorLayout),
    "v5": HeadKind("ioulab.models.heads.anchor:AnchorHead", AnchorLayout),
    "v8": HeadKind(
        "ioulab.models.heads.anchor_free:AnchorFreeHead",
        SlotsLastLayout,
        has_anchors=False,
        nms_free_layout=DetectionsLayout,
    ),
}


def head_kind(name: str, origin: object = "the model") -> HeadKind:
    """Look up a head by its name. `origin` is the file that gives the name, for the error."""
    if name not in HEADS:
        raise IoULabError(f"{origin} has a head called '{name}', which this release does not know. Upgrade IoULab.")
    return HEADS[name]
