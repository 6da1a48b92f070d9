"""Loading pretrained weights into a new network, and reporting what was and was not loaded."""

import copy
import logging
from collections.abc import Sequence

from ioulab.checkpoints.checkpoint import Checkpoint
from ioulab.datasets.classes import same_classes
from ioulab.models.backbone import Timm
from ioulab.models.network import Network
from ioulab.models.spec import parse_activation
from ioulab.models.transfer import Transfer, plan_transfer, transfer_layers

log = logging.getLogger(__name__)


def layers_without_weights(network: Network, pretrained: Checkpoint | None) -> tuple[int, ...]:
    """Return the layers that `load_pretrained` would leave as they are, though they have weights to learn."""
    loaded = plan_transfer(pretrained.network, network).loaded if pretrained else {}
    return tuple(
        index
        for index, layer in enumerate(network.layers)
        if layer.state_dict() and not loaded.get(index) and not (isinstance(layer, Timm) and layer.pretrained)
    )


def levels_with_weights(network: Network, pretrained: Checkpoint | None) -> tuple[bool, ...]:
    """Tell for each level of the head whether `load_pretrained` gives it weights."""
    loaded = copy.deepcopy(network.head).load_from(pretrained.network.head, {}) if pretrained else []
    return tuple(stride in loaded for stride in network.head.spec.strides)


def load_pretrained(network: Network, names: Sequence[str], pretrained: Checkpoint | None) -> None:
    """Load whatever fits from the checkpoint, and timm's weights for a backbone that the checkpoint lacks."""
    loaded: dict[int, int] = {}
    if pretrained:
        transfer = transfer_layers(pretrained.network, network)
        loaded = transfer.loaded
        _report_layers(transfer, network, pretrained.network)
        classes = same_classes(names, pretrained.names)
        head_strides = network.head.load_from(pretrained.network.head, classes)
        _report_head(head_strides, len(classes), network, pretrained.network)
    for index, layer in enumerate(network.layers):
        if isinstance(layer, Timm) and layer.pretrained and loaded.get(index, 0) < len(layer.state_dict()):
            layer.load_pretrained()
            log.info("Weights: timm's pretrained %s", layer.name)


def _report_layers(transfer: Transfer, network: Network, source: Network) -> None:
    layers = network.spec.layers
    loaded = sum(transfer.loaded.values())
    total = sum(transfer.totals.values())
    level = logging.INFO if 2 * loaded >= total else logging.WARNING
    log.log(level, "Weights: %d of the %d tensors before the head come from %s", loaded, total, source.spec.origin)

    incomplete = {index: count for index, count in transfer.loaded.items() if count < transfer.totals[index]}
    if not_loaded := [str(layers[index]) for index, count in incomplete.items() if count == 0]:
        log.info("  Not loaded: %s", ", ".join(not_loaded))
    if partly_loaded := [str(layers[index]) for index, count in incomplete.items() if count > 0]:
        log.info("  Partly loaded: %s", ", ".join(partly_loaded))

    for stale in transfer.stale_inputs:
        log.warning(
            "%s: %s takes %s, but in the weights it took what is now %s. "
            "If a layer was inserted or removed before those, change that 'from' from %d to %d.",
            network.spec.origin,
            layers[stale.layer],
            layers[stale.written],
            layers[stale.expected],
            stale.written,
            stale.expected,
        )
    trained_activation = parse_activation(source.spec.settings.activation)
    activation = parse_activation(network.spec.settings.activation)
    if trained_activation != activation:
        log.warning("The weights were trained with %s, and this model uses %s.", trained_activation[0], activation[0])


def _report_head(strides: list[int], known_classes: int, network: Network, source: Network) -> None:
    head = network.head
    if strides:
        listed = ", ".join(map(str, strides))
        log.info("  Head: loaded at strides %s, with %d of %d classes, by name", listed, known_classes, head.classes)
    else:
        log.info("  Head: not loaded, as its inputs or its outputs differ")
    if source.head.spec.decode != head.spec.decode:
        log.info("  Boxes decode as %s does now, and no longer as %s", head.spec.decode, source.head.spec.decode)
