"""The weights of a GPTQ or AWQ checkpoint, as AutoGPTQ, GPTQModel, AutoAWQ and AutoRound save them.

Both store `scales` as [groups, outputs], and `qzeros` likewise, packed into int32 along the outputs. GPTQ's `qweight`
is [inputs, outputs], packed along the inputs, and AWQ's is packed along the outputs.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from quantkit.architectures import Config
from quantkit.base.errors import InputError, brief
from quantkit.checkpoint import Checkpoint
from quantkit.checkpoint.stored import FLOAT_DTYPES, StoredTensor
from quantkit.formats.compressed.packing import unpack_words, words_for
from quantkit.formats.foreign import QuantizedTensors, RegroupedWeight, row_spans
from quantkit.quant import InputPlan, QTensor, Scheme
from quantkit.quant.arrays import Shape

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight consecutive outputs lies in its word
# By name: whether it is packed as AWQ's, and what was subtracted from each zero point.
_LAYOUTS = {
    "gptq": (False, 1), "gptq_v2": (False, 0), "gemm": (True, 0),
    "auto_round:auto_gptq": (False, 1), "auto_round:gptqmodel": (False, 0), "auto_round:auto_awq": (True, 0),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class _PackedWeight:
    parts: dict[str, StoredTensor]
    shape: Shape
    scheme: Scheme
    is_awq: bool
    zero_point_offset: int

    plan: ClassVar[InputPlan] = InputPlan()

    @property
    def nbytes(self) -> int:
        return self.scheme.stored_bytes(self.shape)

    def load(self, mapped: bool = False) -> QTensor:
        words, half = self.parts["qweight"].load(mapped=True), 2 ** (self.scheme.bits - 1)
        codes = np.empty(self.shape, np.int8)
        for span in row_spans(self.shape[:: -1 if self.is_awq else 1]):
            if self.is_awq:
                codes[:, span] = self._by_output(words[span])
            else:
                codes[span] = unpack_words(words[:, span].T, self.shape[1], self.scheme.bits)
        points = self._by_output(self.parts["qzeros"].load()).astype(np.int16) + self.zero_point_offset
        points = np.ascontiguousarray((points + half) % (2 * half) - half, np.int8)
        scales = np.ascontiguousarray(self.parts["scales"].load().T, np.float32)
        return QTensor(codes, scales, points, self.scheme, (1, self.scheme.block_size))

    def _by_output(self, words: np.ndarray) -> np.ndarray:
        """[outputs, rows], from rows that are packed along the outputs."""
        values = unpack_words(words, self.shape[0], self.scheme.bits)
        return (values.reshape(-1, 8)[:, _AWQ_PLACES].reshape(values.shape) if self.is_awq else values).T


def gptq_awq_tensors(checkpoint: Checkpoint, settings: Config) -> QuantizedTensors:
    found, (is_awq, offset) = QuantizedTensors(dict(checkpoint.stored)), _layout(settings)
    for module in (name.removesuffix(".qweight") for name in checkpoint.stored if name.endswith(".qweight")):
        where = f"{checkpoint.location.weights}: {brief(module)}"
        parts = found.take(module, ("qweight", "qzeros", "scales", "g_idx"))
        shape, scheme = _shape_and_scheme(where, parts, settings, is_awq)
        weight = _PackedWeight(parts, shape, scheme, is_awq, offset)
        groups = _column_groups(where, parts, shape[1], scheme.block_size)
        source = weight if groups is None else RegroupedWeight(shape, None, weight, groups)
        kind = f"{'AWQ' if is_awq else 'GPTQ'} int{scheme.bits} group {scheme.block_size}"
        found.add(module, source, kind, "with float inputs")
    return found


def _layout(settings: Config) -> tuple[bool, int]:
    key, default = {"awq": ("version", "gemm"), "auto-round": ("packing_format", "auto_round:auto_gptq")}.get(
        str(settings.get("quant_method")), ("checkpoint_format", settings.get("format", "gptq"))
    )
    if (name := str(settings.get(key, default)).lower()) not in _LAYOUTS or settings.get("is_marlin_format"):
        raise InputError(f"{settings.where}: its {key} is {brief(name)}. quantkit reads {', '.join(_LAYOUTS)}.")
    if settings.count("act_bits", 16) < 16 or settings.get("rotation") or settings.get("adapter"):
        raise InputError(f"{settings.where}: has act_bits, a rotation or an adapter, which quantkit cannot run.")
    return _LAYOUTS[name]


def _shape_and_scheme(
    where: str, parts: dict[str, StoredTensor], settings: Config, is_awq: bool
) -> tuple[Shape, Scheme]:
    """These follow from the tensors' shapes, as a config may give some layers other bits or groups."""
    for name, dtypes in (("qweight", ("I32",)), ("qzeros", ("I32",)), ("scales", FLOAT_DTYPES)):
        if (part := parts.get(name)) is None or part.dtype not in dtypes or len(part.shape) != 2 or 0 in part.shape:
            raise InputError(f"{where} lacks its {name}, a matrix of {dtypes[0]}.")
    (groups, outputs), words = parts["scales"].shape, parts["qweight"].shape
    bits = 32 * parts["qzeros"].shape[1] // outputs
    fits = bits in ((4,) if is_awq else (2, 3, 4, 8)) and parts["qzeros"].shape == (groups, words_for(outputs, bits))
    if not fits or words[1] != (outputs / 8 if is_awq else outputs):
        raise InputError(f"{where} has a qweight, qzeros and scales whose shapes do not fit together.")
    inputs, stated = words[0] if is_awq else 32 * words[0] // bits, settings.count("group_size", -1, low=-1)
    size = stated if stated > 0 and -(-inputs // stated) == groups else inputs // groups
    if size < 1 or -(-inputs // size) != groups:
        raise InputError(f"{where} has {groups} groups, which do not fit its {inputs} inputs.")
    return (outputs, inputs), Scheme("block", min(size, inputs), bits, affine=True)


def _column_groups(where: str, parts: dict[str, StoredTensor], inputs: int, size: int) -> np.ndarray | None:
    """Each column's group, if activation order has scattered them."""
    if (stored := parts.get("g_idx")) is None:
        return None
    groups = stored.load() if stored.dtype in ("I32", "I64") and stored.shape == (inputs,) else None
    if groups is None or groups.min() < 0 or groups.max() >= -(-inputs // size):
        raise InputError(f"{where} has a g_idx that does not name a group for each input.")
    return None if np.array_equal(groups, np.arange(inputs) // size) else groups
