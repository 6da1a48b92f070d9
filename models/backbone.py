"""Any timm model as a backbone."""

import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ioulab.errors import IoULabError, first_line, needs_extra

# How timm's transformers are told to take any input size. Each family knows one of these, or none.
ANY_SIZE_OPTIONS: tuple[dict[str, Any], ...] = ({"dynamic_img_size": True}, {"strict_img_size": False})


class Timm(nn.Module):
    """Runs a timm model, and returns its feature maps by stride. Only `load_pretrained` downloads anything."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, pretrained: bool = True) -> None:
        super().__init__()
        if not re.fullmatch(r"[\w.-]+", name):  # 'hf-hub:...' in someone's checkpoint would reach the network
            raise IoULabError(f"'{name}' is not a timm model's name, such as resnet18.a1_in1k.")
        if not isinstance(pretrained, bool):
            raise IoULabError(f"the second argument is True or False, not {pretrained!r}.")
        self.name = name
        self.pretrained = pretrained
        self.body = _create(name, pretrained=False)
        self.strides: list[int] = self.body.feature_info.reduction()
        self.outputs_nhwc = "NHWC" in str(getattr(self.body, "output_fmt", ""))
        config = self.body.pretrained_cfg
        self.register_buffer("mean", torch.tensor(config["mean"]).float().view(1, 3, 1, 1))
        self.register_buffer("deviation", torch.tensor(config["std"]).float().view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        maps = self.body((images - self.mean) / self.deviation)
        if self.outputs_nhwc:
            maps = [features.permute(0, 3, 1, 2) for features in maps]
        return dict(zip(self.strides, maps, strict=True))

    def load_pretrained(self) -> None:
        """Load timm's pretrained weights, which timm downloads unless it has them in its cache."""
        try:
            self.body.load_state_dict(_create(self.name, pretrained=True).state_dict())
        except Exception as error:  # noqa: BLE001, the hub's client has errors of its own and of its HTTP library's
            raise IoULabError(
                f"cannot get timm's weights for {self.name}: {first_line(error)} To train it from scratch, "
                f"write the layer's arguments as [{self.name}, False]."
            ) from None


def _create(name: str, pretrained: bool) -> Any:
    with needs_extra("timm"):
        import timm
    config = timm.models.get_pretrained_cfg(name)
    if config and config.fixed_input_size:
        for options in ANY_SIZE_OPTIONS:
            with suppress(TypeError):  # this family does not know the option
                return timm.create_model(name, pretrained, features_only=True, **options)
    return timm.create_model(name, pretrained, features_only=True)


class Feature(nn.Module):
    """Picks the feature map of one stride from the output of a Timm layer."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, maps: dict[int, Tensor]) -> Tensor:
        if self.stride not in maps:
            raise ValueError(f"the backbone's strides are {', '.join(map(str, maps))}.")
        return maps[self.stride]
