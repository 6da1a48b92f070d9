"""The recipe's optimizers, with their parameter groups, gradient scaling and clipping."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ioulab.config.hyp import RecipeSettings
from ioulab.models.network import Network
from ioulab.training.muon import Muon
from ioulab.training.schedule import StepSchedule

PRETRAINED_LR_SHARE = 0.1  # of Muon's lr0: at one learning rate, AdamW moves a weight about ten times as far
ParamGroup = dict[str, Any]


class Optimizer:
    """One optimizer for all parameters, or Muon for the kernels with AdamW for the rest. They step together."""

    def __init__(
        self,
        network: Network,
        recipe: RecipeSettings,
        weight_decay_scale: float,
        dtype: torch.dtype,
        new_layers: Sequence[int] = (),
        spares_pretrained: bool = False,
        loaded_levels: Sequence[bool] = (),
    ) -> None:
        """The last three arguments are those of `RunSettings`, and apply beside Muon alone."""
        self.parameters = _trainable(network.parameters())
        self.clip_norm = recipe.clip_norm
        self.scaler = torch.amp.GradScaler(self.parameters[0].device.type, enabled=dtype is torch.float16)
        weight_decay = recipe.weight_decay * weight_decay_scale
        uses_muon = recipe.optimizer == "Muon"

        kernels = _trainable(_muon_kernels(network)) if uses_muon else []
        spared = pretrained_weights_outside_muon(network, new_layers) if uses_muon and spares_pretrained else []
        levels = list(zip(network.head.levels, loaded_levels, strict=False))
        if uses_muon:
            spared += _depthwise_kernels(level for level, is_loaded in levels if is_loaded)
        groups = _elementwise_groups(network, {*kernels, *spared}, weight_decay)
        if spared:
            spared_lr = PRETRAINED_LR_SHARE * recipe.lr0
            groups.append({"params": _trainable(spared), "lr": spared_lr, "weight_decay": weight_decay})
        self.optimizers = [_elementwise_optimizer(groups, recipe)]
        if kernels:
            new_modules = [network.layers[index] for index in new_layers]
            new_modules += [level for level, is_loaded in levels if not is_loaded]
            new_parameters = {parameter for module in new_modules for parameter in module.parameters()}
            muon_groups: list[ParamGroup] = [
                {"params": [kernel for kernel in kernels if kernel not in new_parameters]},
                {"params": [kernel for kernel in kernels if kernel in new_parameters], "lr": recipe.new_rows_lr0},
            ]
            muon_dtype = dtype if dtype is torch.bfloat16 else torch.float32
            self.optimizers.append(Muon(muon_groups, recipe.lr0, recipe.momentum, weight_decay, muon_dtype))
        self._joint = _JointOptimizer(self.optimizers)
        for group in self.param_groups:
            group["peak_lr"] = group["lr"]

    @property
    def param_groups(self) -> list[ParamGroup]:
        """Return the groups of biases, weights, norms and any spared weights, and then Muon's."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def learning_rates(self) -> tuple[float, float, float]:
        """Return the learning rates of biases, kernels and norms, as results.csv has them."""
        elementwise, *muon = self.optimizers
        biases, weights, norms = elementwise.param_groups[:3]
        kernels = muon[0].param_groups[0] if muon else weights
        return biases["lr"], kernels["lr"], norms["lr"]

    def backward(self, loss: Tensor) -> None:
        """Back-propagate the loss, scaled if the run is in float16."""
        self.scaler.scale(loss).backward()

    def step(self, scheduled: StepSchedule) -> None:
        """Apply the gradients at the scheduled learning rate and momentum, and clear them."""
        for group in self.param_groups:
            group["lr"] = group["peak_lr"] * scheduled.lr_factor
            if "momentum" in group:
                group["momentum"] = scheduled.momentum
        self.param_groups[0]["lr"] += scheduled.extra_bias_lr
        self.scaler.unscale_(self._joint)
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.clip_norm)
        self.scaler.step(self._joint)
        self._joint.zero_grad()
        self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizers' state, with the gradients that are accumulated towards the next step."""
        return {
            "members": [optimizer.state_dict() for optimizer in self.optimizers],
            "scaler": self.scaler.state_dict(),
            "gradients": [parameter.grad for parameter in self.parameters],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        for optimizer, saved in zip(self.optimizers, state["members"], strict=True):
            optimizer.load_state_dict(saved)
            _match_layouts(optimizer)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        for parameter, gradient in zip(self.parameters, state["gradients"], strict=True):
            parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient)


class _JointOptimizer(torch.optim.Optimizer):
    """Several optimizers as one, so that GradScaler skips the step of all when any gradient overflows."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        groups = [{"params": group["params"]} for optimizer in optimizers for group in optimizer.param_groups]
        super().__init__(groups, {})
        self.optimizers = optimizers

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for optimizer in self.optimizers:
            optimizer.step()


def pretrained_weights_outside_muon(network: Network, new_layers: Sequence[int]) -> list[Tensor]:
    """Return the linear, depthwise and embedding weights of the layers that got pretrained weights."""
    kernels = set(_muon_kernels(network))
    loaded = [layer for index, layer in enumerate(network.layers) if index not in new_layers]
    return [weight for layer in loaded for weight in layer.parameters() if weight.ndim > 1 and weight not in kernels]


def _depthwise_kernels(levels: Iterable[nn.Module]) -> list[Tensor]:
    modules = [module for level in levels for module in level.modules()]
    return [module.weight for module in modules if isinstance(module, nn.Conv2d) and module.groups > 1]


def _muon_kernels(network: Network) -> list[Tensor]:
    """Return the kernels that are matrices. The rows of an output layer or a depthwise kernel are unrelated."""
    output_layers = network.head.output_layers()
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    return [conv.weight for conv in convolutions if conv.groups == 1 and conv not in output_layers]


def _trainable(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if parameter.requires_grad]


def _elementwise_groups(network: Network, taken: set[Tensor], weight_decay: float) -> list[ParamGroup]:
    """Group the parameters that are not `taken` as biases, weights and norms. Only weights decay."""
    biases: list[Tensor] = []
    weights: list[Tensor] = []
    norms: list[Tensor] = []
    for name, parameter in network.named_parameters():
        if not parameter.requires_grad or parameter in taken:
            continue
        if name.endswith("bias"):
            biases.append(parameter)
        elif parameter.ndim > 1:
            weights.append(parameter)
        else:
            norms.append(parameter)
    return [{"params": biases}, {"params": weights, "weight_decay": weight_decay}, {"params": norms}]


def _elementwise_optimizer(groups: list[ParamGroup], recipe: RecipeSettings) -> torch.optim.Optimizer:
    if recipe.optimizer == "SGD":
        return torch.optim.SGD(groups, recipe.lr0, recipe.momentum, nesterov=True, foreach=True)
    lr = recipe.adamw_lr0 if recipe.optimizer == "Muon" else recipe.lr0
    adam = torch.optim.Adam if recipe.optimizer == "Adam" else torch.optim.AdamW
    return adam(groups, lr, (recipe.momentum, recipe.beta2), weight_decay=0, fused=True)


def _match_layouts(optimizer: torch.optim.Optimizer) -> None:
    """Lay each moment out as its parameter is. Fused kernels need that, and another device may have saved it."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.ndim == 4 and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter).copy_(value)
