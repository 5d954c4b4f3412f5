"""Schemes, recipes and quantized tensors: values over NumPy or CuPy arrays, with no I/O."""

from quantkit.quant.inputs import InputPlan, Rotate, Smooth
from quantkit.quant.qtensor import QTensor
from quantkit.quant.scheme import Scheme

__all__ = ["InputPlan", "QTensor", "Rotate", "Scheme", "Smooth"]
