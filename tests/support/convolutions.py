"""The shapes of convolution that the conformance suite sweeps."""

from dataclasses import dataclass

from quantkit.backends.specs import ConvSpec
from support.operands import KINDS, normal, uneven


@dataclass(frozen=True)
class Geometry:
    image: tuple  # NCHW
    weight: tuple
    stride: tuple = (1, 1)
    padding: tuple = (0, 0, 0, 0)
    dilation: tuple = (1, 1)
    groups: int = 1

    def operands(self, kind):
        """An NHWC input and its layer."""
        batch, channels, height, width = self.image
        weight, bias, plan = KINDS[kind].weight(*self.weight), normal(self.weight[0]), KINDS[kind].plan
        spec = ConvSpec(weight, bias, plan, self.stride, self.padding, self.dilation, self.groups)
        return uneven(batch, height, width, channels), spec


GEOMETRIES = {
    "everything": Geometry((6, 16, 32, 32), (12, 8, 3, 3), (2, 3), (2, 2, 3, 3), (2, 3), groups=2),
    "wide_padding": Geometry((4, 16, 6, 6), (16, 16, 3, 3), padding=(2, 2, 2, 2)),
    "one_pixel": Geometry((1, 1, 1, 1), (32, 1, 3, 3), padding=(1, 1, 1, 1)),
    "only_padding": Geometry((1, 33, 2, 2), (5, 33, 1, 1), padding=(3, 0, 1, 4)),
    "stem": Geometry((2, 3, 13, 15), (24, 3, 7, 7), (2, 2), (3, 3, 3, 3)),
    "patches": Geometry((2, 3, 32, 48), (70, 3, 16, 16), (16, 16)),
    "pointwise": Geometry((2, 96, 5, 7), (67, 96, 1, 1)),
    "pointwise_strided": Geometry((3, 64, 7, 7), (130, 64, 1, 1), (2, 2)),
    "deep": Geometry((1, 288, 7, 7), (130, 288, 3, 3), padding=(1, 1, 1, 1)),
    "many_pixels": Geometry((2, 32, 37, 41), (16, 32, 3, 3), padding=(1, 1, 1, 1)),
    "odd_channels": Geometry((2, 37, 6, 5), (13, 37, 2, 3), (2, 1), (0, 1, 2, 0)),
    "depthwise": Geometry((2, 35, 9, 8), (35, 1, 3, 3), padding=(1, 1, 1, 1), groups=35),
    "depthwise_strided": Geometry((1, 144, 11, 12), (144, 1, 5, 5), (2, 2), (2, 1, 2, 1), (1, 2), groups=144),
    "depthwise_multiplier": Geometry((2, 6, 5, 5), (18, 1, 3, 2), groups=6),
    "narrow_groups": Geometry((1, 32, 6, 6), (32, 4, 3, 3), padding=(1, 1, 1, 1), groups=8),
    "waveform": Geometry((2, 1, 1, 403), (40, 1, 1, 10), (1, 5)),
    "long_grouped_1d": Geometry((1, 96, 1, 21), (96, 48, 1, 32), padding=(0, 0, 16, 15), groups=2),
}
