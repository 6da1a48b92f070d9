"""Any timm model as a backbone."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from ioulab.errors import IoULabError, first_line, needs_extra

# How timm's transformers are told to take any input size. Each family knows one of these, or none.
ANY_SIZE = ({"dynamic_img_size": True}, {"strict_img_size": False})


class Timm(nn.Module):
    """Gives its feature maps by stride. Building one downloads nothing; `load_pretrained` does."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, pretrained: bool = True) -> None:
        super().__init__()
        if not re.fullmatch(r"[\w.-]+", name):  # 'hf-hub:...' in someone's checkpoint would reach the network
            raise IoULabError(f"'{name}' is not a timm model's name, such as resnet18.a1_in1k.")
        if not isinstance(pretrained, bool):
            raise IoULabError(f"the second argument is True or False, not {pretrained!r}.")
        self.name, self.pretrained = name, pretrained
        self.body = _create(name, pretrained=False)
        self.strides: list[int] = self.body.feature_info.reduction()
        self.channels_at_end = "NHWC" in str(getattr(self.body, "output_fmt", ""))
        for buffer, key in (("mean", "mean"), ("deviation", "std")):
            self.register_buffer(buffer, torch.tensor(self.body.pretrained_cfg[key]).float().view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> dict[int, Tensor]:
        maps = self.body((images - self.mean) / self.deviation)
        maps = [features.permute(0, 3, 1, 2) for features in maps] if self.channels_at_end else maps
        return dict(zip(self.strides, maps, strict=True))

    def load_pretrained(self) -> None:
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
    for extra in ANY_SIZE if config and config.fixed_input_size else ():
        try:
            options: dict[str, Any] = extra
            return timm.create_model(name, pretrained, features_only=True, **options)
        except TypeError:
            continue
    return timm.create_model(name, pretrained, features_only=True)


class Feature(nn.Module):
    """The map of one stride, from a Timm layer."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, maps: dict[int, Tensor]) -> Tensor:
        if self.stride not in maps:
            raise ValueError(f"the backbone's strides are {', '.join(map(str, maps))}.")
        return maps[self.stride]
