"""From a command's options to a `RunSpec`. This happens once, and whatever is known to be wrong stops here."""

import dataclasses

import torch

from ioulab.checkpoints.checkpoint import Checkpoint
from ioulab.config.hyp import Hyp
from ioulab.config.options.common import DEFAULT_MODEL
from ioulab.config.options.training import RunOptions, TrainOptions
from ioulab.datasets import shapes
from ioulab.datasets.fraction import images_in_fraction
from ioulab.datasets.records import fingerprint
from ioulab.errors import IoULabError, first_line
from ioulab.imaging.letterbox import InputGeometry
from ioulab.models.network import Network
from ioulab.models.spec import ModelSpec, read_model_spec, with_anchors
from ioulab.system.devices import training_precision
from ioulab.system.files import files_digest
from ioulab.training import auto_settings
from ioulab.training.ddp import SINGLE_PROCESS, DistContext
from ioulab.training.inputs import RunInputs, dataset_digest, is_quick_to_read
from ioulab.training.optimizer import pretrained_weights_outside_muon
from ioulab.training.pretrained import layers_without_weights
from ioulab.training.spec import Digests, RunSettings, RunSpec

IMAGE_SIZE = 640
PATIENCE = 100


def resolve_spec(
    options: RunOptions, hyp: Hyp, inputs: RunInputs, device: torch.device, dist: DistContext = SINGLE_PROCESS
) -> RunSpec:
    """Resolve every automatic setting, with the help of a network that is built only to be measured."""
    dataset = inputs.dataset
    model = _choose_model(options, inputs.pretrained)
    is_pretrained = inputs.pretrained is not None or model.has_pretrained_backbone
    images = images_in_fraction(dataset, options.fraction or 1)
    hyp = hyp.fitted(auto_settings.choose_epochs(options), images, is_pretrained)
    digests = Digests(
        labels=fingerprint(dataset),
        dataset=dist.broadcast(lambda: dataset_digest(dataset) if is_quick_to_read(dataset) else None),
        weights=dist.broadcast(lambda: files_digest([options.weights] if options.weights else [])),
    )
    dist.check_same({"dataset": digests.labels, "hyp": hyp.to_dict(), "model": model.document})

    with torch.random.fork_rng(devices=[]):
        network = Network(model, len(dataset.names), hyp.loss.family.head)
    _dry_run(network)
    settings = dist.broadcast(lambda: _resolve_settings(options, hyp, inputs, network, device, dist))
    settings = dataclasses.replace(settings, device=str(device), threads=auto_settings.choose_threads(options, dist))
    plugins = tuple(path.absolute() for path in options.plugin)
    return RunSpec(hyp, settings, model, network.stride, network.head.spec.strides, digests, plugins)


def _choose_model(options: RunOptions, pretrained: Checkpoint | None) -> ModelSpec:
    """Return the model of --cfg, or else the checkpoint's with the anchors that it was trained with."""
    if options.cfg or pretrained is None:
        return read_model_spec(options.cfg or DEFAULT_MODEL)
    network = pretrained.network
    if not network.head.spec.anchors:
        return network.spec
    flat_levels = [[side for anchor in level for side in anchor] for level in network.head.spec.anchors]
    return with_anchors(network.spec, flat_levels)


def _resolve_settings(
    options: RunOptions, hyp: Hyp, inputs: RunInputs, network: Network, device: torch.device, dist: DistContext
) -> RunSettings:
    usual = InputGeometry.square(IMAGE_SIZE if options.data else shapes.IMAGE_SIZE)
    geometry = usual.changed([options.imgsz] if options.imgsz else [], options.tile, network.stride)
    imgsz = geometry.frame[0]
    epochs = auto_settings.choose_epochs(options)
    fraction = options.fraction or 1.0
    images = images_in_fraction(inputs.dataset, fraction)
    sync_bn = isinstance(options, TrainOptions) and options.sync_bn
    precision = options.precision or training_precision(device)

    image_bytes = auto_settings.cached_bytes(inputs.dataset, geometry)
    cache = options.cache or auto_settings.choose_cache(image_bytes, device)
    workers = options.workers
    if workers is None:
        workers = auto_settings.choose_workers(cache, image_bytes, device, dist)

    free = auto_settings.memory_beside_cache(device, cache, image_bytes, dist)
    per_image = auto_settings.activation_bytes(network, imgsz, options.multi_scale, precision)
    limit = dist.world_size * int(free // per_image)
    batch_size = auto_settings.choose_batch_size(
        options.batch_size, hyp, images, epochs, limit, device, dist.world_size
    )
    auto_settings.check_ranks(batch_size, sync_bn, device, dist.world_size)
    if batch_size < 2 * dist.world_size and imgsz <= network.stride:
        raise IoULabError("BatchNorm needs more than one value per channel. Raise --batch-size or --imgsz.")

    is_long = images * epochs * imgsz**2 >= auto_settings.COMPILE_FROM_PIXELS
    # A rank that failed to compile would leave the others waiting in a synchronised BatchNorm.
    would_repay = device.type == "cuda" and is_long and not sync_bn
    compiles = auto_settings.choose_compile(options.compile, options.rect or options.multi_scale, would_repay)

    is_pretrained = inputs.pretrained is not None or network.spec.has_pretrained_backbone
    new_layers = layers_without_weights(network, inputs.pretrained) if is_pretrained else ()
    return RunSettings(
        data=str(inputs.dataset.source),
        cfg=network.spec.origin,
        weights=str(options.weights or ""),
        single_cls=options.single_cls,
        skip_bad=options.skip_bad,
        epochs=epochs,
        imgsz=imgsz,
        tile=geometry.tile,
        fraction=fraction,
        batch_size=batch_size,
        seed=options.seed or 0,
        rect=options.rect,
        multi_scale=options.multi_scale,
        noautoanchor=options.noautoanchor,
        frozen_layers=frozen_layers(options.freeze, network),
        new_layers=new_layers,
        spares_pretrained=is_pretrained and bool(pretrained_weights_outside_muon(network, new_layers)),
        patience=PATIENCE if options.patience is None else options.patience,
        noval=options.noval,
        val_period=options.val_period or 1,
        device=str(device),
        device_was_given=options.device is not None,
        precision=precision,
        compile=compiles,
        threads=auto_settings.choose_threads(options, dist),
        cache=cache,
        workers=workers,
        world_size=dist.world_size,
        sync_bn=sync_bn,
        name=options.name,
        nosave=options.nosave,
        noplots=options.noplots,
        save_period=options.save_period or -1,
    )


def frozen_layers(freeze: tuple[int, ...], network: Network) -> tuple[int, ...]:
    """Return the layers that --freeze names: one number is a count, and several are the layers themselves."""
    layers = range(freeze[0]) if len(freeze) == 1 else sorted(set(freeze))
    if layers and layers[-1] >= len(network.layers):
        raise IoULabError(
            f"--freeze: the model has layers 0 to {len(network.layers) - 1} before its head, and the head must train."
        )
    return tuple(layers)


def _dry_run(network: Network) -> None:
    """Run the network on another shape than it was built with, and backwards too if it has a plugin's block."""
    origin = network.spec.origin
    has_plugin = bool(network.plugin_blocks())
    images = torch.rand(1, 3, 2 * network.stride, 3 * network.stride, generator=torch.Generator().manual_seed(0))
    try:
        with torch.set_grad_enabled(has_plugin):
            raw = network.eval()(images)
            if has_plugin:
                raw.sum().backward()
    except Exception as error:  # noqa: BLE001, a plugin can raise anything
        raise IoULabError(f"{origin}: the model must run at any image size, and fails: {first_line(error)}") from None
    # A bad gradient spreads to every layer before its own, so the search starts at the end.
    for layer, module in reversed(list(zip(network.spec.layers, network.layers, strict=False))):
        gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
        if not all(gradient.isfinite().all() for gradient in gradients):
            raise IoULabError(
                f"{origin}: gradients are not finite from {layer} back. Check your blocks there and after it."
            )
