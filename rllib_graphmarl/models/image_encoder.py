"""Convolutions over the images in a flat input."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from rllib_graphmarl.data.spaces import Image

CHANNELS = (16, 32)
"""Output channels of the first layer, and of every other layer."""
MAX_OUTPUT_SIDE = 6
LARGE_SIDE = 64


class ImageEncoder(nn.Module):
    """Replaces each image in a flat input by its CNN features, and leaves the rest unchanged.

    Args:
        input_size: Size of the flat input.
        images: The offset and shape of each image in it.
    """

    def __init__(self, input_size: int, images: Sequence[Image]) -> None:
        super().__init__()
        self.images, self.stacks, self.out_width = images, nn.ModuleList(), input_size
        for image in images:
            cnn, output_size = _build_cnn(image)
            self.stacks.append(cnn)
            self.out_width += output_size - (image.stop - image.start)

    def forward(self, x: Float[Tensor, "... input_size"]) -> Float[Tensor, "... out_width"]:
        parts, offset = [], 0
        for image, cnn in zip(self.images, self.stacks, strict=True):
            pixels = x[..., image.start : image.stop].reshape(-1, *image.shape)
            features = cnn(pixels if image.channels_first else pixels.permute(0, 3, 1, 2))
            parts += [x[..., offset : image.start], features.reshape(*x.shape[:-1], -1)]
            offset = image.stop
        return torch.cat([*parts, x[..., offset:]], dim=-1) if parts else x


def _build_cnn(image: Image) -> tuple[nn.Module, int]:
    """Return a CNN that downsamples to at most `MAX_OUTPUT_SIDE`, and its output size."""
    layers: list[nn.Module] = []
    channels, sides = image.channels, image.spatial_shape
    while not layers or max(sides) > MAX_OUTPUT_SIDE:
        strides = [4 if n >= LARGE_SIDE else 2 if n > MAX_OUTPUT_SIDE else 1 for n in sides]
        kernel = [5 if stride == 4 else 3 for stride in strides]
        width = CHANNELS[bool(layers)]
        layers += [nn.Conv2d(channels, width, kernel, strides, [k // 2 for k in kernel]), nn.ReLU()]  # type: ignore[arg-type]
        channels = width
        sides = tuple((side - 1) // stride + 1 for side, stride in zip(sides, strides, strict=True))
    return nn.Sequential(*layers), channels * sides[0] * sides[1]


def get_channel_pools(size: int, images: Sequence[Image]) -> Int[Tensor, "size"]:
    """Map each of `size` features to the first index of its image channel, or else to itself."""
    pools = torch.arange(size)
    for image in images:
        pixels = pools[image.start : image.stop].view(image.shape)
        pixels.copy_((pixels[:, :1, :1] if image.channels_first else pixels[:1, :1]).clone())
    return pools
