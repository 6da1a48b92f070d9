"""The recipe's optimisers, stepped together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ioulab.hyp import RecipeSettings
from ioulab.models.network import Network
from ioulab.training.muon import Muon
from ioulab.training.schedule import Pace


class _Joint(torch.optim.Optimizer):
    """Several optimizers as one, so that GradScaler skips the step of all when any gradient overflows."""

    def __init__(self, members: Sequence[torch.optim.Optimizer]) -> None:
        super().__init__([{"params": group["params"]} for member in members for group in member.param_groups], {})
        self.members = members

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()


class Optimiser:
    def __init__(
        self,
        network: Network,
        recipe: RecipeSettings,
        decay_scale: float,
        dtype: torch.dtype,
        new_rows: Sequence[int] = (),
        pretrained_lr: float = 0.0,
    ) -> None:
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.clip_norm = recipe.clip_norm
        self.scaler = torch.amp.GradScaler(self.parameters[0].device.type, enabled=dtype is torch.float16)
        kernels = _muon_kernels(network.rows) if recipe.optimizer == "Muon" else []
        decay = recipe.weight_decay * decay_scale
        pretrained = pretrained_weights_outside_muon(network, new_rows) if pretrained_lr else []
        elementwise_groups = _groups(network, {*kernels, *pretrained}, decay)
        if pretrained:
            trainable = [weight for weight in pretrained if weight.requires_grad]
            elementwise_groups.append({"params": trainable, "lr": pretrained_lr, "weight_decay": decay})
        self.members = [_elementwise(elementwise_groups, recipe)]
        if kernels:
            muon_type = dtype if dtype is torch.bfloat16 else torch.float32
            new = {kernel for row in new_rows for kernel in _muon_kernels(network.rows[row])}
            groups: list[dict[str, Any]] = [
                {"params": [kernel for kernel in kernels if kernel not in new]},
                {"params": [kernel for kernel in kernels if kernel in new], "lr": recipe.new_rows_lr0},
            ]
            self.members.append(Muon(groups, recipe.lr0, recipe.momentum, decay, muon_type))
        self.joint = _Joint(self.members)
        for group in self.groups():
            group["peak_lr"] = group["lr"]

    def groups(self) -> list[dict[str, Any]]:
        """Biases, weights, norms, then Muon's kernels."""
        return [group for member in self.members for group in member.param_groups]

    def rates(self) -> tuple[float, float, float]:
        """Of biases, kernels and norms, as results.csv has them."""
        elementwise, *muon = self.members
        biases, weights, norms = (group["lr"] for group in elementwise.param_groups[:3])
        return biases, muon[0].param_groups[0]["lr"] if muon else weights, norms

    def state(self) -> dict[str, Any]:
        members = [member.state_dict() for member in self.members]
        return {
            "members": members,
            "scaler": self.scaler.state_dict(),
            "gradients": [one.grad for one in self.parameters],
        }

    def restore(self, state: dict[str, Any]) -> None:
        for member, saved in zip(self.members, state["members"], strict=True):
            member.load_state_dict(saved)
            _match_layouts(member)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        for parameter, gradient in zip(self.parameters, state["gradients"], strict=True):  # of an unfinished step
            parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self, pace: Pace) -> None:
        for number, group in enumerate(self.groups()):
            group["lr"] = group["peak_lr"] * pace.rate + (0 if number else pace.bias_boost)
            if "momentum" in group:
                group["momentum"] = pace.momentum
        self.scaler.unscale_(self.joint)
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.clip_norm)
        self.scaler.step(self.joint)
        self.joint.zero_grad()
        self.scaler.update()


def _match_layouts(optimizer: torch.optim.Optimizer) -> None:
    """Lay each moment out as its parameter is. Fused kernels need that, and another device may have saved it."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.ndim == 4 and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter).copy_(value)


def pretrained_weights_outside_muon(network: Network, new_rows: Sequence[int]) -> list[Tensor]:
    """Return the linear, depthwise and embedding weights of the layers that were loaded from a checkpoint."""
    weights: list[Tensor] = []
    for number, row in enumerate(network.rows):
        if number not in new_rows:
            kernels = {conv.weight for conv in row.modules() if isinstance(conv, nn.Conv2d) and conv.groups == 1}
            weights += [weight for weight in row.parameters() if weight.ndim > 1 and weight not in kernels]
    return weights


def _muon_kernels(rows: nn.Module) -> list[Tensor]:
    """The head's rows are separate predictions, and a depthwise kernel's are separate filters: neither is a matrix."""
    convolutions = (module for module in rows.modules() if isinstance(module, nn.Conv2d))
    return [conv.weight for conv in convolutions if conv.groups == 1 and conv.weight.requires_grad]


def _groups(network: Network, taken: set[Tensor], decay: float) -> list[dict[str, Any]]:
    biases, weights, norms = list[Tensor](), list[Tensor](), list[Tensor]()
    for name, parameter in network.named_parameters():
        if parameter.requires_grad and parameter not in taken:
            (biases if name.endswith("bias") else weights if parameter.ndim > 1 else norms).append(parameter)
    return [{"params": biases}, {"params": weights, "weight_decay": decay}, {"params": norms}]


def _elementwise(groups: list[dict[str, Any]], recipe: RecipeSettings) -> torch.optim.Optimizer:
    if recipe.optimizer == "SGD":
        return torch.optim.SGD(groups, recipe.lr0, recipe.momentum, nesterov=True, foreach=True)
    rate = recipe.adamw_lr0 if recipe.optimizer == "Muon" else recipe.lr0
    adam = torch.optim.Adam if recipe.optimizer == "Adam" else torch.optim.AdamW
    return adam(groups, rate, (recipe.momentum, recipe.beta2), weight_decay=0, fused=True)
