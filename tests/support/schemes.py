"""Every kind of scheme, for tests that must hold for all of them."""

import itertools

from quantkit.quant import Scheme

SCHEMES = [
    Scheme(granularity, block_size, bits, affine, scale_dtype)
    for (granularity, block_size, scale_dtype), bits, affine in itertools.product(
        [("tensor", 32, "f32"), ("channel", 32, "f16"), ("block", 3, "f32"), ("block", 4, "f16")], (8, 4), (False, True)
    )
]
