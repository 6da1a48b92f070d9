"""The training step and the epoch."""

from typing import Any

import torch
from torch import Tensor, nn

from ioulab.concurrency import progress
from ioulab.devices import memory_format, network_input
from ioulab.errors import IoULabError
from ioulab.hyp import Hyp
from ioulab.models.network import Network
from ioulab.training.average import MovingAverage
from ioulab.training.batches import Batch, Batches
from ioulab.training.compiling import compiled
from ioulab.training.device_render import tint, warp
from ioulab.training.optimiser import Optimiser
from ioulab.training.parallel import distributed, synchronise_norms
from ioulab.training.ranks import ALONE, Ranks
from ioulab.training.schedule import Schedule
from ioulab.training.settings import RunSettings
from ioulab.utils.loss import build_loss

STEPS_PER_READING = 16  # reading the loss makes a GPU wait


class DivergedError(IoULabError):
    """The loss or the weights stopped being finite."""


class Trainer:
    def __init__(self, network: Network, batches: Batches, hyp: Hyp, run: RunSettings, ranks: Ranks = ALONE) -> None:
        self.batches, self.hyp, self.run, self.ranks = batches, hyp, run, ranks
        self.device, self.dtype = torch.device(run.device), getattr(torch, run.precision)
        self.network = _ready(network, hyp, run)
        self.loss = build_loss(hyp.loss, network.head.layout, run.imgsz)
        # The ranks' gradients are averaged. With this weight they add up to those of the whole batch.
        self.loss_weight = ranks.count * self.loss.weight_of_part(len(ranks.share(run.batch_size)) / run.batch_size)
        self.schedule = Schedule(hyp.recipe, run.epochs, len(batches), run.batch_size)
        # Decay acts once per optimiser step, so it follows the images that a step really holds.
        images_per_step = run.batch_size * round(self.schedule.full_accumulation)
        decay_scale = images_per_step / (hyp.recipe.nominal_batch or images_per_step)
        self.optimiser = Optimiser(network, hyp.recipe, decay_scale, self.dtype, run.new_rows, run.pretrained_lr)
        self.accumulated = 0
        self.forward: nn.Module = network
        # A graph's gradients are overwritten at its next run, so they can be neither accumulated nor exchanged.
        self.uses_graphs = (
            run.compile and self.device.type == "cuda" and self.schedule.full_accumulation == ranks.count == 1
        )
        if run.compile:
            self._compile()
        if ranks.count > 1:
            self.forward = distributed(self.forward, network, self.device)
        self.average = MovingAverage(network, hyp.recipe.ema_decay)

    def _compile(self) -> None:
        def try_out(forward: nn.Module) -> Tensor:
            if self.run.cache == "device":
                renderer = self.batches.device_renderer
                renderer.warp, renderer.tint = torch.compile(warp, dynamic=False), torch.compile(tint, dynamic=False)
            return self._predict(forward, next(self.batches.of_epoch(0, self.ranks)))

        forward = compiled(self.network, self.uses_graphs, try_out)
        if forward is not None:
            self.forward = forward
        elif self.run.cache == "device":
            self.batches.device_renderer.warp, self.batches.device_renderer.tint = warp, tint

    def _predict(self, forward: nn.Module, batch: Batch) -> Tensor:
        if self.uses_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not torch.float32):
            raw: Tensor = forward(network_input(batch.pixels, self.device, self.dtype))
        return raw

    def state(self) -> dict[str, Any]:
        """What resuming needs beside the averaged weights, which are the checkpoint's own."""
        return {
            "tensors": self.network.state_dict() if self.average.decay else None,
            "optimiser": self.optimiser.state(),
            "average_updates": self.average.updates,
            "accumulated": self.accumulated,
            "mean_iou_loss": self.loss.box_loss.context.mean_iou_loss,
        }

    def restore(self, state: dict[str, Any]) -> None:
        if state["tensors"]:
            self.network.load_state_dict(state["tensors"])
        self.optimiser.restore(state["optimiser"])
        self.average.updates, self.accumulated = state["average_updates"], state["accumulated"]
        self.loss.box_loss.context.mean_iou_loss = state["mean_iou_loss"]

    def train_step(self, batch: Batch, step: int) -> Tensor:
        """Returns the box, objectness and class terms."""
        loss = self.loss(self._predict(self.forward, batch), batch.targets, batch.size)
        self.optimiser.backward(loss.total * self.loss_weight)
        self.accumulated += 1
        pace = self.schedule.at(step)
        if self.accumulated >= pace.accumulate:
            self.optimiser.step(pace)
            self.average.update()
            self.accumulated = 0
        return loss.terms

    def train_epoch(self, epoch: int) -> list[float]:
        """Returns the epoch's mean box, objectness and class terms."""
        # For blocks with dropout, so that resuming needs no state.
        torch.manual_seed(self.run.seed * 2**20 + epoch + self.ranks.own * 1_000_003)
        steps, total = len(self.batches), torch.zeros(3, device=self.device)
        with progress(
            self.batches.of_epoch(epoch, self.ranks), f"Epoch {epoch + 1}/{self.run.epochs}", steps, "batch"
        ) as bar:
            for done, batch in enumerate(bar, 1):
                total += self.train_step(batch, epoch * steps + done - 1)
                if done % STEPS_PER_READING == 0:
                    self.ranks.average([total])  # so that all stop together
                    self._check_finite([total], epoch)
                    bar.set_postfix_str("box {:.4g}, obj {:.4g}, cls {:.4g}".format(*(total / done).tolist()), False)
        self._agree(total)
        weights = [one.detach().half() for one in self.network.parameters()]  # no sane weight overflows even that
        self._check_finite([total, *self.network.buffers(), *weights], epoch)
        return [term / steps for term in total.tolist()]

    def _agree(self, total: Tensor) -> None:
        """Running statistics end an epoch a little apart on each rank. All go on from their mean, which is saved."""
        if self.ranks.count > 1:
            context, networks = self.loss.box_loss.context, dict.fromkeys((self.network, self.average.network))
            context.mean_iou_loss = torch.as_tensor(context.mean_iou_loss, device=self.device).clone()
            buffers = [one for network in networks for name, one in network.named_buffers() if "running_" in name]
            self.ranks.average([total, context.mean_iou_loss, *buffers])

    def _check_finite(self, tensors: list[Tensor], epoch: int) -> None:
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise DivergedError(
                f"training diverged in epoch {epoch + 1}: the loss or the weights have blown up. Lower lr0 "
                f"(now {self.hyp.recipe.lr0:g}) or the loss gains in the hyp file. Earlier epochs' weights are kept."
            )


def _ready(network: Network, hyp: Hyp, run: RunSettings) -> Network:
    device = torch.device(run.device)
    network.to(device, memory_format=memory_format(device)).train()  # type: ignore[call-overload]
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = hyp.recipe.bn_momentum
    if run.sync_bn and run.ranks > 1:
        synchronise_norms(network)
    for row in run.frozen_rows:
        network.rows[row].eval().requires_grad_(False)
    return network
