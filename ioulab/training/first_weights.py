"""The network that a new run starts from, and a report of what in it is pretrained."""

import logging
from collections.abc import Sequence

from ioulab.checkpoint import Model
from ioulab.datasets.classes import same_classes
from ioulab.errors import IoULabError
from ioulab.hyp import Hyp
from ioulab.models.backbone import Timm
from ioulab.models.network import Network
from ioulab.models.spec import ModelSpec, parse_activation, read_spec, with_anchors
from ioulab.models.transfer import Transfer, transfer_weights
from ioulab.options.common import DEFAULT_MODEL
from ioulab.options.training import TrainOptions

log = logging.getLogger(__name__)


def choose_spec(options: TrainOptions, hyp: Hyp, source: Model | None) -> ModelSpec:
    if source and not options.cfg:
        fitted = source.network.head.layout.anchors
        spec = with_anchors(source.network.spec, [[side for anchor in level for side in anchor] for level in fitted])
    else:
        spec = read_spec(options.cfg or DEFAULT_MODEL)
    if hyp.recipe.anchors:
        spec = with_anchors(spec, max(hyp.recipe.anchors, 1))
    if isinstance(spec.anchors, int) and options.noautoanchor:
        raise IoULabError(f"--noautoanchor: a count of anchors has to be fitted. List the anchors in {spec.origin}.")
    return spec


def load_pretrained(network: Network, names: Sequence[str], source: Model | None) -> list[int]:
    """Whatever fits from `source`, and timm's weights for a backbone that it lacks. Returns the rows that got none."""
    totals = {number: len(row.state_dict()) for number, row in enumerate(network.rows)}
    loaded = dict.fromkeys(totals, 0)
    if source:
        classes = same_classes(names, source.names)
        transfer = transfer_weights(source.network, network, classes)
        loaded |= transfer.loaded
        _report(transfer, network, source, len(classes))
    for number, row in enumerate(network.rows):
        if isinstance(row, Timm) and row.pretrained and loaded[number] < totals[number]:
            row.load_pretrained()
            loaded[number] = totals[number]
            log.info("Weights: timm's pretrained %s", row.name)
    return [number for number, total in totals.items() if total and not loaded[number]]


def has_pretrained_backbone(spec: ModelSpec) -> bool:
    return any(row.module == "Timm" and row.args[1:2] != (False,) for row in spec.rows)


def _report(transfer: Transfer, network: Network, source: Model, known_classes: int) -> None:
    loaded, total, head = sum(transfer.loaded.values()), sum(transfer.totals.values()), network.head
    log.log(
        logging.INFO if 2 * loaded >= total else logging.WARNING,
        "Weights: %d of the %d tensors before the head come from %s",
        *(loaded, total, source.network.spec.origin),
    )
    for title, wholly in (("Not loaded", True), ("Partly loaded", False)):
        rows = [
            row for row, count in transfer.loaded.items() if count < transfer.totals[row] and (count == 0) == wholly
        ]
        if rows:
            log.info("  %s: %s", title, ", ".join(str(network.spec.rows[row]) for row in rows))
    for stale in transfer.stale_inputs:
        layers = network.spec.rows
        log.warning(
            "%s: %s takes %s, but in the weights it took what is now %s. "
            "If a row was inserted or removed before those, change that 'from' from %d to %d.",
            *(network.spec.origin, layers[stale.row], layers[stale.written], layers[stale.expected]),
            *(stale.written, stale.expected),
        )
    if transfer.head_strides:
        strides = ", ".join(map(str, transfer.head_strides))
        log.info(
            "  Head: box and objectness at strides %s, and %d of %d classes, by name",
            strides,
            known_classes,
            head.classes,
        )
    else:
        log.info("  Head: not loaded, as its inputs or its number of anchors differ")
    old, new = (parse_activation(one.spec.header.activation) for one in (source.network, network))
    if old != new:
        log.warning("The weights were trained with %s, and this model uses %s.", old[0], new[0])
    if source.network.head.layout.decode != head.layout.decode:
        log.info(
            "  Boxes decode as %s does now, and no longer as %s", head.layout.decode, source.network.head.layout.decode
        )
