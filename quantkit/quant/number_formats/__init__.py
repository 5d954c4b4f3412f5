"""The number formats that a quantized weight can have, by name."""

from quantkit.quant.number_formats.base import NumberFormat
from quantkit.quant.number_formats.ggml import GGML_FORMATS, GgmlFormat
from quantkit.quant.number_formats.integer import INT4, INT8, INTEGER_FORMATS
from quantkit.quant.number_formats.minifloat import FP8, MXFP4, NVFP4

NUMBER_FORMATS: dict[str, NumberFormat] = {
    each.name: each for each in (*INTEGER_FORMATS, FP8, NVFP4, MXFP4, *GGML_FORMATS)
}

__all__ = ["FP8", "INT4", "INT8", "MXFP4", "NUMBER_FORMATS", "NVFP4", "GgmlFormat", "NumberFormat"]
