"""Building layers from a checkpoint's tensors by name, and recording each tensor's role. Matrices load lazily."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantkit import nn
from quantkit.architectures.base import UnknownArchitectureError
from quantkit.base.errors import InputError, brief, suggestion, warn
from quantkit.base.words import counted
from quantkit.checkpoint.format import StoredQTensor
from quantkit.checkpoint.stacks import ExpertStack
from quantkit.checkpoint.stored import FLOAT_DTYPES, StoredTensor
from quantkit.nn.conv import Sizes
from quantkit.quant.arrays import Shape
from quantkit.quant.matrices import effective_weight
from quantkit.quant.roles import TensorInfo
from quantkit.quant.sources import WeightSource

_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
# Buffers, copies and pre-training heads that valid checkpoints hold and that no task reads.
_IGNORED = re.compile(
    r"(^|\.)(inv_freq|position_ids|token_type_ids|num_batches_tracked|attn\.(masked_)?bias|masked_spec_embed"
    r"|(pooler\.dense|cls\.seq_relationship)\.(weight|bias)|(lm_head|predictions)(\.decoder)?\.bias)$"
)


def unwrapped(name: str) -> str:
    """A tensor's name without what torch's wrappers, such as DataParallel, put into it."""
    return _WRAPPERS.sub("", name)


class Weights:
    """Methods that take a `path` add ".weight" and ".bias" to it. A missing or misshapen tensor is refused."""

    def __init__(self, tensors: Mapping[str, WeightSource], where: object = "The model") -> None:
        self.declared: dict[str, TensorInfo] = {}  # the quantizable tensors, by stored name
        self.copies: dict[str, str] = {}  # tied tensors that are stored twice: the copy's name, then the other's
        self.dequantized: list[str] = []  # quantized tensors that `array` gave out as float32
        self.stacks: list[ExpertStack] = []  # the fused experts, whose matrices take their place in `tensors`
        self.carried: list[str] = []  # tensors of a part that is not run, such as a vision tower. They stay float
        self.tensors, self._where = dict(tensors), where
        self._used: set[str] = set()
        self.optional_prefixes()

    def optional_prefixes(self, *prefixes: str) -> None:
        """Match names with or without these prefixes, as only some checkpoints have the base model's."""
        self._prefixes = prefixes
        self._names: dict[str, str] = {}
        for name in self.tensors:
            if (other := self._names.setdefault(self._canonical(name), name)) != name:
                raise InputError(f"{self._where}: holds both {brief(other)} and {brief(name)}, which mean one tensor.")

    def _canonical(self, name: str) -> str:
        name = unwrapped(name)
        for prefix in self._prefixes:
            name = name.removeprefix(prefix)
        stem, dot, last = name.rpartition(".")
        return stem + dot + _OLD_NAMES.get(last, last)

    def has(self, name: str) -> bool:
        return self._canonical(name) in self._names

    def stored_name(self, name: str) -> str:
        if not self.has(name):
            alike = [known for known in self._names.values() if known not in self._used][:500]
            raise InputError(f"{self._where}: lacks the tensor {brief(name)}.{suggestion(name, alike)}")
        return self._names[self._canonical(name)]

    def shape(self, name: str) -> Shape:
        return self.tensors[self.stored_name(name)].shape

    def source(self, name: str, shape: Shape) -> WeightSource:
        stored = self.stored_name(name)
        source = self.tensors[stored]
        if source.shape != shape:
            raise InputError(
                f"{self._where}: {brief(stored)} is {list(source.shape)}, but the config means {list(shape)}."
            )
        if isinstance(source, StoredTensor) and source.dtype not in FLOAT_DTYPES:
            raise InputError(f"{self._where}: {brief(stored)} is {source.dtype}, not a float tensor.")
        self._used.add(stored)
        return source

    def array(self, name: str, shape: Shape) -> np.ndarray:
        """A small tensor as float32. Recipes do not quantize it. If it is stored quantized, it is dequantized."""
        source, stored = self.source(name, shape), self.stored_name(name)
        if source.scheme and stored not in self.dequantized:
            self.dequantized.append(stored)
        with np.errstate(over="ignore"):
            return effective_weight(source.load(), source.plan, 1)

    def declare(
        self, name: str, shape: Shape, role: str, input_axis: int = 1, groups: int = 1
    ) -> tuple[WeightSource, str]:
        """Mark a weight as quantizable, and return it with its stored name."""
        source, stored = self.source(name, shape), self.stored_name(name)
        if isinstance(source, StoredQTensor) and source.description.input_axis != input_axis:
            raise InputError(
                f"{self._where}: {brief(stored)} was quantized along another axis, with no architecture known. "
                "Quantize again with --config or --architecture."
            )
        self.declared.setdefault(stored, TensorInfo(stored, role, shape, input_axis, groups))
        return source, stored

    def bias(self, path: str, size: int, present: bool = True) -> np.ndarray | None:
        return self.array(f"{path}.bias", (size,)) if present else None

    def linear(
        self,
        path: str,
        outputs: int,
        inputs: int,
        bias: bool = True,
        transposed: bool = False,
        *,
        keep_float: bool = False,
    ) -> nn.Linear:
        """`transposed` is for matrices stored as [in, out]. With `keep_float`, recipes do not quantize the layer."""
        shape, axis = ((inputs, outputs), 0) if transposed else ((outputs, inputs), 1)
        source, name = self.declare(f"{path}.weight", shape, "linear", axis)
        if keep_float:
            del self.declared[name]
        return nn.Linear(source, self.bias(path, outputs, bias), input_axis=axis, path=name)

    def expert(self, name: str, shape: Shape, stack: str, bias: np.ndarray | None = None) -> nn.Linear:
        """One projection of one expert. `stack` is as in `TensorInfo`."""
        source, stored = self.declare(name, shape, "linear")
        self.declared[stored] = replace(self.declared[stored], stack=stack)
        return nn.Linear(source, bias, path=stored)

    def unstack(self, stack: ExpertStack) -> ExpertStack:
        """Split fused experts into their matrices, unless they are stored so. Returns the stack by its stored name."""
        first = stack.names(0)[0]
        if self.has(first):
            stack = replace(stack, name=self.stored_name(first).removesuffix(first.removeprefix(stack.name)))
        else:
            source, stack = self.source(stack.name, stack.shape), replace(stack, name=self.stored_name(stack.name))
            if not isinstance(source, StoredTensor):
                raise UnknownArchitectureError("its fused experts were quantized as one tensor")
            del self.tensors[stack.name], self._names[self._canonical(stack.name)]
            self.tensors |= (matrices := stack.split(source))
            self._names |= {self._canonical(name): name for name in matrices}
        self.stacks.append(stack)
        return stack

    def ignore(self, pattern: re.Pattern[str]) -> list[str]:
        """Mark the unused tensors whose names match as ones that the model rightly has no use for, and list them."""
        self._used.update(names := [name for name in self.unused() if pattern.search(name)])
        return names

    def carry(self, pattern: re.Pattern[str]) -> None:
        """Keep the tensors whose names match as they are: they are neither run nor quantized."""
        self.carried += self.ignore(pattern)

    def conv(
        self,
        path: str,
        shape: Shape,
        bias: bool = True,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        batch_norm: str | None = None,
        eps: float = 1e-5,
        keep_float: bool = False,
    ) -> nn.Conv2d:
        """`shape` is [out, in / groups, length] or [out, in / groups, height, width].

        `batch_norm` is the path of a batch norm that follows, which is folded in with this `eps`. With `keep_float`,
        recipes do not quantize the layer.
        """
        source, name = self.source(f"{path}.weight", shape), self.stored_name(f"{path}.weight")
        if not keep_float:
            self.declare(name, shape, "conv", groups=groups)
        offset, gain = self.bias(path, shape[0], bias), None
        if batch_norm is not None:
            parts = ("weight", "bias", "running_mean", "running_var")
            weight, shift, mean, variance = (self.array(f"{batch_norm}.{p}", shape[:1]).astype(float) for p in parts)
            if not (variance + eps > 0).all():
                raise InputError(f"{self._where}: {brief(batch_norm + '.running_var')} is negative or not a number.")
            gain = weight / np.sqrt(variance + eps)
            offset = shift + gain * ((0 if offset is None else offset) - mean)
        kind = nn.Conv1d if len(shape) == 3 else nn.Conv2d
        return kind(source, offset, stride, padding, dilation, groups, gain=gain, path=name)

    def embedding(self, path: str, count: int, width: int) -> nn.Embedding:
        source, name = self.declare(f"{path}.weight", (count, width), "embedding")
        return nn.Embedding(source, path=name)

    def table_and_head(
        self, table: str, head: str, shape: Shape, tied: bool, bias: np.ndarray | None = None
    ) -> tuple[nn.Embedding, nn.Linear]:
        """A language model's token embedding and LM head. A tied pair may be stored under either name, or both."""
        table, head = f"{table}.weight", f"{head}.weight"
        if tied and self.has(table) and self.has(head):
            tied = self._equal(table, head, shape)
            if tied:
                self.copies[self.stored_name(head)] = self.stored_name(table)
            else:
                warn(f"The config ties {head} to {table}, but the two differ. The stored {head} is used.")
        if not tied:
            embedding_source, embedding_name = self.declare(table, shape, "embedding")
            head_source, head_name = self.declare(head, shape, "head")
            return nn.Embedding(embedding_source, path=embedding_name), nn.Linear(head_source, bias, path=head_name)
        kept, alias = (head, table) if self.has(head) and not self.has(table) else (table, head)
        source, name = self.declare(kept, shape, "head")
        self.declared[name] = replace(self.declared[name], aliases=(alias,))
        return nn.Embedding(source, path=name), nn.Linear(source, bias, path=name)

    def shared(self, paths: Sequence[str], shape: Shape) -> str:
        """The first of these paths that is stored. The others stand for the same weight, and may hold copies of it."""
        first, *others = [path for path in paths if self.has(f"{path}.weight")] or paths[:1]
        for other in others:
            if not self._equal(f"{first}.weight", f"{other}.weight", shape):
                raise UnknownArchitectureError(f"its {other} differs from its {first}")
            self.copies[self.stored_name(f"{other}.weight")] = self.stored_name(f"{first}.weight")
        return first

    def _equal(self, first: str, second: str, shape: Shape) -> bool:
        a, b = self.source(first, shape), self.source(second, shape)
        if isinstance(a, StoredTensor) and isinstance(b, StoredTensor) and a.dtype == b.dtype:
            return all(np.array_equal(*pair) for pair in zip(a.byte_blocks(), b.byte_blocks(), strict=True))
        return not (a.scheme or b.scheme) and np.array_equal(self.array(first, shape), self.array(second, shape))

    def layer_norm(self, path: str, width: int, eps: float, bias: bool = True) -> nn.LayerNorm:
        name = f"{path}.weight"
        return nn.LayerNorm(self.array(name, (width,)), self.bias(path, width, bias), eps, path=self.stored_name(name))

    def group_norm(self, path: str, groups: int, channels: int, eps: float) -> nn.GroupNorm:
        name = f"{path}.weight"
        weight, bias = self.array(name, (channels,)), self.bias(path, channels)
        return nn.GroupNorm(groups, weight, bias, eps, path=self.stored_name(name))

    def rms_norm(self, path: str, width: int, eps: float, zero_centered: bool = False) -> nn.RMSNorm:
        """A `zero_centered` norm multiplies by one plus its stored weight, as Gemma's do."""
        weight = self.array(name := f"{path}.weight", (width,))
        return nn.RMSNorm(weight + 1 if zero_centered else weight, eps, path=self.stored_name(name))

    def unused(self) -> list[str]:
        return [name for name in self.tensors if name not in self._used]

    def warn_of_ignored(self) -> None:
        """Warn of unused tensors, such as a head or further layers: the config may be another model's."""
        if ignored := [name for name in self.unused() if not (_IGNORED.search(name) or self._is_zero_bias(name))]:
            warn(
                f"{self._where}: the config has no place for {counted(len(ignored), 'tensor')}, such as "
                f"{brief(ignored[0])}. The model runs without them."
            )

    def _is_zero_bias(self, name: str) -> bool:
        """AutoGPTQ gives each layer that has no bias one of zeros."""
        source = self.tensors[name]
        is_bias = name.endswith(".bias") and isinstance(source, StoredTensor) and source.dtype in FLOAT_DTYPES
        return is_bias and not np.any(np.asarray(source.load()))

    def warn_of_dequantized(self) -> None:
        if names := self.dequantized:
            warn(
                f"{self._where}: the architecture reads {counted(len(names), 'quantized tensor')}, such as "
                f"{brief(names[0])}, through `weights.array`, so they run in float32 with float activations. "
                "`weights.linear`, `conv` and `embedding` give layers that run quantized."
            )
