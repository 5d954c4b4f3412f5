"""Merging a LoRA adapter into its base's tensors. A merged tensor is float32, and is computed as it is read."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.base.errors import InputError, brief
from quantkit.checkpoint.lora_config import MERGE_WITH_PEFT, LoraConfig
from quantkit.checkpoint.stored import FLOAT_DTYPES, ComputedTensor, StoredTensor

Tensors = dict[str, StoredTensor]

_PART = re.compile(r"(.+)\.lora_(?:(embedding_)?([AB])(?:\.weight)?|(B\.bias|magnitude_vector)(?:\.weight)?)")
# What differs between a published checkpoint's names and those of transformers 5's modules.
_RENAMED = {
    r"(?<![^.])model\.|(?<=vision_tower\.)vision_model\.": "",
    r"encoder\.layer\.": "layers.",
    r"attention\.attention\.([qkv])\w+": r"attention.\1_proj",
    r"attention\.output\.dense": "attention.o_proj",
    r"intermediate\.dense": "mlp.fc1",
    r"(?<=\d\.)output\.dense": "mlp.fc2",
}
_BLOCK_VALUES = 1 << 20
_HEAD = "lm_head.weight"
_TOKEN_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|shared|word_embeddings|tok_embeddings)\.weight$")
_LANGUAGE_HEAD = re.compile(r"(cls|lm_head|vocab_(transform|layer_norm|projector))\.|decoder\.bias|final_logits_bias")
_CLASSIFIER = re.compile(r"(score|classifier|\w+\.out_proj)\.weight")


@dataclass(frozen=True, slots=True)
class _Merged(ComputedTensor):
    """gain * (base + scaling * B @ A). If `transposed`, the base is [inputs, outputs]."""

    base: StoredTensor
    a: StoredTensor
    b: StoredTensor
    scaling: float
    transposed: bool
    gain: np.ndarray | None = None  # DoRA's, for each output

    def rows(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self.shape[0])
        merged = np.empty((stop - start, math.prod(self.shape[1:])), np.float32)
        for rows, block in self.blocks(start, stop):
            if self.gain is not None:
                block *= self.gain if self.transposed else self.gain[rows, None]
            merged[rows.start - start : rows.stop - start] = block
        return merged

    def blocks(self, start: int, stop: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Rows of the sum before the gain, in float64."""
        a, b = (factor.load().reshape(factor.shape[0], -1) for factor in (self.a, self.b))
        left, right = (a.T, b) if self.transposed else (b, a.T)
        right, step = _for_exact_products(right).T, max(_BLOCK_VALUES // len(right), 1)
        for first in range(start, stop, step):
            rows = slice(first, min(first + step, stop))
            block = self.scaling * (_for_exact_products(left[rows]) @ right)
            yield rows, block + self.base.read(first * block.shape[1], block.shape).astype(np.float64)

    def with_magnitudes(self, magnitudes: np.ndarray) -> _Merged:
        """DoRA: each output's weights are scaled to a trained length."""
        squares = [np.square(block).sum(axis=int(not self.transposed)) for _, block in self.blocks(0, self.shape[0])]
        norms = np.sqrt(np.sum(squares, axis=0) if self.transposed else np.concatenate(squares))
        return replace(self, gain=np.divide(magnitudes, norms, out=np.zeros_like(norms), where=norms > 0))


@dataclass(frozen=True, slots=True)
class _MergedBias(ComputedTensor):
    base: StoredTensor
    added: StoredTensor
    scaling: float

    def rows(self, span: slice) -> np.ndarray:
        base, added = (each.load()[span].astype(np.float64) for each in (self.base, self.added))
        return (base + self.scaling * added).astype(np.float32)


def saved_bytes(tensor: StoredTensor) -> int:
    """A tensor's size. A merged one's is that of its base, whose type it would be saved in."""
    return (tensor.base if isinstance(tensor, _Merged | _MergedBias) else tensor).nbytes


def _for_exact_products(factor: np.ndarray) -> np.ndarray:
    """Round each row to about 24 bits below its largest value, so that float64 sums a dot product with no rounding.

    The merged weights, and so their hash, are then the same with every BLAS.
    """
    values, bits = factor.astype(np.float64), (53 - factor.shape[1].bit_length()) // 2
    shift = bits - np.frexp(np.abs(values).max(axis=1, keepdims=True))[1]
    return np.asarray(np.ldexp(np.rint(np.ldexp(values, shift)), -shift))


def merge(
    base: Mapping[str, StoredTensor], config: Mapping[str, Any], adapter: Mapping[str, StoredTensor], lora: LoraConfig
) -> tuple[Tensors, dict[str, Any]]:
    """The merged model's tensors, and the changes to its config."""
    tensors, names, changes = dict(base), _BaseNames(base), dict[str, Any]()
    whole, modules = _by_module(adapter, lora)
    classes = config.get("architectures")
    base_class = str(classes[0]) if isinstance(classes, list) and classes else None
    if base_class and (model_class := lora.model_class(base_class)) != base_class:
        changes["architectures"] = [model_class]
        if re.search("Classification$|Answering$|(?<!Head)Model$", model_class):
            tensors = {name: tensor for name, tensor in tensors.items() if not _LANGUAGE_HEAD.match(name)}
    table = next((name for name in base if _TOKEN_EMBEDDING.search(name) and "vision" not in name), None)
    base_class = changes.get("architectures", [base_class or ""])[0]
    generates = re.search("(LM|LMHeadModel|ConditionalGeneration)$", base_class)
    is_tied = bool(table and generates) and config.get("tie_word_embeddings", names.find(_HEAD) is None)
    head = names.find(_HEAD) or _HEAD
    if is_tied:
        tensors.setdefault(head, base[str(table)])
    for name, tensor in whole.items():
        tensors[stored := names.find(name) or name] = tensor
        if stored == table and tensor.shape != base[stored].shape:
            changes |= _text_setting(config, vocab_size=tensor.shape[0])
        if _CLASSIFIER.fullmatch(name) and tensor.shape and len(config.get("id2label") or ()) != tensor.shape[0]:
            labels = [f"LABEL_{index}" for index in range(tensor.shape[0])]
            changes |= {"id2label": dict(enumerate(labels)), "label2id": None}
    for module, parts in modules.items():
        tensors |= _merged_module(module, names.find(f"{module}.weight") or f"{module}.weight", parts, tensors, lora)
    if is_tied:
        assert table is not None
        if _stay_tied(tensors[table], tensors[head], base[table], base.get(head), lora):
            tensors = {name: tensor for name, tensor in tensors.items() if name != head or name in base}
        elif config.get("is_encoder_decoder") or "Masked" in base_class:
            raise InputError(f"{lora.file}: changes {table} or the head that is tied to it. {MERGE_WITH_PEFT}")
        else:
            changes |= _text_setting({**config, **changes}, tie_word_embeddings=False) | {"tie_word_embeddings": False}
    return tensors, changes


def _stay_tied(
    table: StoredTensor, head: StoredTensor, old_table: StoredTensor, old_head: StoredTensor | None, lora: LoraConfig
) -> bool:
    """peft trains the embedding and the head apart, unless `ensure_weight_tying` is set."""
    if head is (old_head or old_table) and (table is old_table or lora.flag("ensure_weight_tying")):
        return table is old_table or old_head is None
    return old_head is None and (head.dtype, head.checksum()) == (table.dtype, table.checksum())


def _text_setting(config: Mapping[str, Any], **values: Any) -> dict[str, Any]:
    text = config.get("text_config")
    return {"text_config": text | values} if isinstance(text, dict) else values


def _by_module(adapter: Mapping[str, StoredTensor], lora: LoraConfig) -> tuple[Tensors, dict[str, Tensors]]:
    """The tensors that replace the base's, and the LoRA tensors of each module."""
    whole, modules = {}, defaultdict[str, Tensors](dict)
    for saved, tensor in adapter.items():
        name = saved.removeprefix("base_model.model.")
        if found := _PART.fullmatch(name):
            modules[found[1]]["".join(filter(None, found.groups()[1:]))] = tensor
        elif "lora_" in name or "trainable_tokens" in name:
            raise InputError(f"{tensor.file}: {brief(saved)} is not named as peft saves a LoRA. {MERGE_WITH_PEFT}")
        elif ".original_module." not in name:
            whole[re.sub(r"\.(base_layer|modules_to_save)\.", ".", name)] = tensor
    if not modules:
        raise InputError(f"{lora.file.parent}: its weights hold no LoRA tensors.")
    return whole, modules


def _merged_module(module: str, name: str, parts: Tensors, tensors: Tensors, lora: LoraConfig) -> Tensors:
    where, kind = next(iter(parts.values())).file, "embedding_" if "embedding_A" in parts else ""
    if name not in tensors:
        raise InputError(f"{where}: adapts {brief(module)}, and the base model has no weight of that name.")
    wanted = [f"{kind}A", f"{kind}B", *["magnitude_vector"] * lora.flag("use_dora")]
    if parts.keys() - {"B.bias"} != set(wanted) or any(each.dtype not in FLOAT_DTYPES for each in parts.values()):
        raise InputError(f"{where}: {brief(module)} must have {', '.join('lora_' + part for part in wanted)} in float.")
    base, a, b, rank = tensors[name], parts[wanted[0]], parts[wanted[1]], lora.rank(module)
    if a.shape[:1] != (rank,) or b.shape[1:2] != (rank,) or math.prod(b.shape[2:]) != 1:
        raise InputError(f"{where}: the factors of {brief(module)} are not of rank {rank}, as {lora.file.name} says.")
    shape, transposed = (b.shape[0], *a.shape[1:]), bool(kind) or _is_conv1d(name, tensors)
    others = [tensor.shape for part, tensor in parts.items() if part in ("B.bias", "magnitude_vector")]
    if base.shape != shape[:: -1 if transposed else 1] or 0 in shape or any(math.prod(s) != shape[0] for s in others):
        raise InputError(
            f"{where}: {brief(module)} is {list(shape)} there, and {list(base.shape)} in the base. Check the base."
        )
    scaling, place = lora.scaling(module), (base.file, base.stamp, 0, "F32")
    weight = _Merged(*place, base.shape, base, a, b, scaling, transposed)
    if "magnitude_vector" in parts:
        weight = weight.with_magnitudes(parts["magnitude_vector"].load().astype(np.float64).ravel())
    if "B.bias" not in parts:
        return {name: weight}
    if (bias := _bias_name(name)) not in tensors or "magnitude_vector" in parts:
        raise InputError(f"{lora.file}: sets lora_bias, which needs a bias in the base's {brief(module)}, and no DoRA.")
    return {name: weight, bias: _MergedBias(*place, shape[:1], tensors[bias], parts["B.bias"], scaling)}


def _bias_name(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"


def _is_conv1d(name: str, tensors: Tensors) -> bool:
    """Whether the layer is stored as [inputs, outputs], like GPT-2's. A square one is stored as its siblings are.

    fan_in_fan_out cannot tell: peft corrects it for each layer, and may save it uncorrected.
    """
    parent = name.rsplit(".", 2)[0] + "."
    siblings = (each for each in tensors if each.startswith(parent) and each.endswith(".weight"))
    shapes = (
        (tensors[each].shape, tensors[_bias_name(each)].shape) for each in siblings if _bias_name(each) in tensors
    )
    return name.count(".") > 1 and any(weight[1:] == bias != weight[:1] for weight, bias in shapes)


class _BaseNames:
    """Finds a stored tensor by its name in transformers' memory, which may add or drop the base model's prefix."""

    def __init__(self, base: Mapping[str, StoredTensor]) -> None:
        self._whole, self._unprefixed = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        for name in base:
            self._whole[key := self._key(name)].append(name)
            self._unprefixed[key.partition(".")[2]].append(name)

    @staticmethod
    def _key(name: str) -> str:
        for stored, in_memory in _RENAMED.items():
            name = re.sub(stored, in_memory, name)
        return name

    def find(self, name: str) -> str | None:
        key = self._key(name)
        found = self._whole.get(key) or self._whole.get(key.partition(".")[2]) or self._unprefixed.get(key, [])
        return found[0] if len(found) == 1 else None
