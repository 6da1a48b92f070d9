"""The training step and the epoch."""

import logging
from typing import Any, cast

import torch
from torch import Tensor, nn

from ioulab.checkpoints.checkpoint import load_stored_state_dict, stored_state_dict
from ioulab.config.hyp import Hyp
from ioulab.errors import IoULabError, first_line
from ioulab.models.network import Network
from ioulab.system.concurrency import progress
from ioulab.system.devices import memory_format, network_input
from ioulab.training.ddp import SINGLE_PROCESS, DistContext, convert_to_sync_batchnorm, wrap_in_ddp
from ioulab.training.ema import ModelEMA
from ioulab.training.loader import Batch, TrainLoader
from ioulab.training.optimizer import Optimizer
from ioulab.training.schedule import Schedule
from ioulab.training.spec import RunSettings
from ioulab.utils.loss import Loss, build_loss

log = logging.getLogger(__name__)
STEPS_PER_READING = 16  # reading the loss makes a GPU wait


class DivergedError(IoULabError):
    """The loss or the weights stopped being finite."""


class Trainer:
    """Trains a network on a loader's batches. It holds the criterion, the optimizer, the schedule and the EMA."""

    def __init__(
        self, network: Network, loader: TrainLoader, hyp: Hyp, settings: RunSettings, dist: DistContext = SINGLE_PROCESS
    ) -> None:
        self.loader = loader
        self.hyp = hyp
        self.settings = settings
        self.dist = dist
        self.device = torch.device(settings.device)
        self.dtype = getattr(torch, settings.precision)
        self.network = _prepare(network, hyp, settings)
        self.criterion = build_loss(hyp.loss, settings.imgsz).to(self.device)
        # DDP averages the ranks' gradients. With this weight they add up to those of the whole batch.
        share = len(dist.shard(settings.batch_size)) / settings.batch_size
        self.loss_weight = dist.world_size * self.criterion.weight_of_shard(share)

        self.schedule = Schedule(hyp.recipe, settings.epochs, len(loader), settings.batch_size)
        self.optimizer = Optimizer(
            network,
            hyp.recipe,
            self.schedule.weight_decay_scale,
            self.dtype,
            settings.new_layers,
            settings.spares_pretrained,
            settings.loaded_levels,
        )
        self.accumulated = 0  # batches since the last optimizer step

        # A CUDA graph's gradients are overwritten at its next replay, so they can be neither accumulated nor exchanged.
        steps_alone = self.schedule.full_accumulation == 1 and dist.world_size == 1
        self.uses_cuda_graphs = settings.compile and self.device.type == "cuda" and steps_alone
        self.forward = self._compile() if settings.compile else network
        if dist.world_size > 1:
            self.forward = wrap_in_ddp(self.forward, network, self.device)
        self.ema = ModelEMA(network, hyp.recipe.ema_decay)

    def train_step(self, batch: Batch, step: int) -> Tensor:
        """Train on one batch, and return the loss's terms."""
        raw = self._predict(self.forward, batch)
        loss: Loss = self.criterion(self.network.head.read(raw, batch.size), batch.targets)
        self.optimizer.backward(loss.total * self.loss_weight)
        self.accumulated += 1
        scheduled = self.schedule.at(step)
        if self.accumulated >= scheduled.accumulate:
            self.optimizer.step(scheduled)
            self.ema.update()
            self.accumulated = 0
        return loss.terms

    def train_epoch(self, epoch: int) -> list[float]:
        """Train on all the batches of one epoch, and return the mean of each of the loss's terms."""
        # Blocks with dropout draw from this, so that resuming needs no random state.
        torch.manual_seed(self.settings.seed * 2**20 + epoch + self.dist.rank * 1_000_003)
        self.criterion.begin_epoch(epoch, self.settings.epochs)
        steps = len(self.loader)
        names = self.hyp.loss.family.terms
        totals = torch.zeros(len(names), device=self.device)
        title = f"Epoch {epoch + 1}/{self.settings.epochs}"
        with progress(self.loader.batches(epoch, self.dist), title, steps, "batch") as bar:
            for index, batch in enumerate(bar):
                totals += self.train_step(batch, epoch * steps + index)
                if (index + 1) % STEPS_PER_READING == 0:
                    self.dist.all_reduce_mean([totals])  # so that all ranks stop together
                    self._check_finite([totals], epoch)
                    means = zip(names, (totals / (index + 1)).tolist(), strict=True)
                    bar.set_postfix_str(", ".join(f"{name} {mean:.4g}" for name, mean in means), refresh=False)
        self.dist.all_reduce_mean([totals, *self._running_statistics()])
        # No sane weight overflows even float16.
        weights = [parameter.detach().half() for parameter in self.network.parameters()]
        self._check_finite([totals, *self.network.buffers(), *weights], epoch)
        return [total / steps for total in totals.tolist()]

    def state_dict(self) -> dict[str, Any]:
        """Return what resuming needs beside the EMA's weights, which are the checkpoint's own."""
        return {
            "tensors": stored_state_dict(self.network) if self.ema.decay else None,
            "optimiser": self.optimizer.state_dict(),
            "average_updates": self.ema.updates,
            "accumulated": self.accumulated,
            "criterion": self.criterion.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        if state["tensors"]:
            load_stored_state_dict(self.network, state["tensors"])
        self.optimizer.load_state_dict(state["optimiser"])
        self.ema.updates = state["average_updates"]
        self.accumulated = state["accumulated"]
        if "criterion" in state:
            self.criterion.load_state_dict(state["criterion"])
        else:  # up to 0.2.0, a checkpoint holds this one value of it
            self.criterion.box_loss.mean_iou_loss.fill_(state["mean_iou_loss"])

    def _predict(self, forward: nn.Module, batch: Batch) -> Tensor:
        if self.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not torch.float32):
            raw: Tensor = forward(network_input(batch.pixels, self.device, self.dtype))
        return raw

    def _compile(self) -> nn.Module:
        """Return the compiled network, or the plain one if compiling fails. The weights are left as they were."""
        log.info("Compiling the network, which takes a minute or two.")
        before = {key: tensor.clone() for key, tensor in self.network.state_dict().items()}
        mode = "reduce-overhead" if self.uses_cuda_graphs else None
        # The first forward and backward pass compiles. The second records a CUDA graph, and the third replays it.
        passes = 3 if self.uses_cuda_graphs else 1
        try:
            self.loader.compile_renderer(True)
            forward = cast(nn.Module, torch.compile(self.network, mode=mode, dynamic=False))
            for _ in range(passes):
                self.network.zero_grad()
                batch = next(self.loader.batches(0, self.dist))
                self._predict(forward, batch).float().sum().backward()
        except Exception as error:  # noqa: BLE001, a missing compiler or an odd block can raise anything
            log.warning("Compiling failed, so training runs without it: %s", first_line(error))
            self.loader.compile_renderer(False)
            return self.network
        finally:
            self.network.load_state_dict(before)
            self.network.zero_grad()
        return forward

    def _running_statistics(self) -> list[Tensor]:
        """Return the buffers that end an epoch a little apart on each rank. All ranks go on from their mean."""
        networks = dict.fromkeys((self.network, self.ema.network))
        norms = [buffer for network in networks for name, buffer in network.named_buffers() if "running_" in name]
        return [*self.criterion.buffers(), *norms]

    def _check_finite(self, tensors: list[Tensor], epoch: int) -> None:
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise DivergedError(
                f"training diverged in epoch {epoch + 1}: the loss or the weights have blown up. Lower lr0 "
                f"(now {self.hyp.recipe.lr0:g}) or the loss gains in the hyp file. Earlier epochs' weights are kept."
            )


def _prepare(network: Network, hyp: Hyp, settings: RunSettings) -> Network:
    """Move the network to its device, set its BatchNorm up, and freeze the layers that the run holds still."""
    device = torch.device(settings.device)
    network.to(device, memory_format=memory_format(device)).train()  # type: ignore[call-overload]
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = hyp.recipe.bn_momentum
    if settings.sync_bn and settings.world_size > 1:
        convert_to_sync_batchnorm(network)
    for index in settings.frozen_layers:
        network.layers[index].eval().requires_grad_(False)
    return network
