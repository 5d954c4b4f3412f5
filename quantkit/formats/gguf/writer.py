"""Writing a GGUF file, a few rows at a time."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from quantkit import nn
from quantkit.architectures.build import LoadedModel
from quantkit.architectures.model_type import GgufOrder
from quantkit.base import progress
from quantkit.base.errors import import_extra, warn
from quantkit.checkpoint.format import StoredQTensor
from quantkit.checkpoint.stored import DTYPES, StoredTensor
from quantkit.formats.chunks import row_chunks
from quantkit.formats.folder import source_keys
from quantkit.formats.gguf import rotation
from quantkit.formats.gguf.generation import sampling_keys, stop_keys, template_keys
from quantkit.formats.gguf.layout import GgufLayout, layout_of, reordered
from quantkit.formats.gguf.vocabulary import vocabulary_keys, vocabulary_of
from quantkit.quant import QTensor
from quantkit.quant.ggml_layout import GGML_TYPES, ggml_type_of
from quantkit.quant.matrices import effective_weight, to_blocks
from quantkit.quant.sources import InMemoryWeight, WeightSource

_FLOAT_NAMES = ("token_types",)  # llama.cpp reads this embedding's first row as float32


@dataclass(frozen=True, eq=False)
class _Tensor:
    name: str
    sources: tuple[WeightSource, ...]  # one, or one for each expert
    order: GgufOrder = field(default_factory=GgufOrder)
    transposed: bool = False
    stacked: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.sources[0].shape[:: -1 if self.transposed else 1]
        return (len(self.sources), *shape) if self.stacked else shape

    @property
    def kind(self) -> str:
        if scheme := (source := self.sources[0]).scheme:
            return ggml_type_of(scheme.format).name
        dtypes = {each.dtype if isinstance(each, StoredTensor) else "F32" for each in self.sources}
        return source.dtype if isinstance(source, StoredTensor) and dtypes in ({"F16"}, {"BF16"}) else "F32"

    def data(self) -> Iterator[np.ndarray]:
        multiple, kind = 1 if self.order.rows is None else len(self.order.rows), self.kind
        for source in self.sources:
            if isinstance(source, StoredQTensor) and "blocks" in source.parts:
                yield from (
                    reordered(np.asarray(chunk), self.order) for chunk in row_chunks(source.parts["blocks"], multiple)
                )
                continue
            for chunk in [source.load().transpose()] if self.transposed else row_chunks(source, multiple):
                chunk = to_blocks(chunk) if isinstance(chunk, QTensor) else chunk.astype(DTYPES[kind], copy=False)
                yield np.ascontiguousarray(reordered(chunk, self.order)).view(np.uint8)


def check_model(loaded: LoadedModel) -> None:
    """Refuse a float model whose settings or tokenizer GGUF cannot hold, before any work is spent on it."""
    model = layout_of(loaded).mapping.tokenizer_model
    vocabulary_keys(vocabulary_of(loaded.folder, loaded.network.traits, model), loaded.folder)


class GgufExport:
    """A GGUF export. The constructor makes every check, so that `write` refuses nothing."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._gguf: ModuleType = import_extra("gguf", "gguf", "GGUF")
        self._layout = layout_of(loaded)
        self._tensors = list({tensor.name: tensor for tensor in _tensors(self._layout)}.values())
        folder, traits = loaded.folder, loaded.network.traits
        vocabulary, templates = (
            vocabulary_of(folder, traits, self._layout.mapping.tokenizer_model),
            template_keys(folder),
        )
        self._keys = sampling_keys(folder) | vocabulary_keys(vocabulary, folder) | templates
        self._keys |= stop_keys(vocabulary, traits, is_chat=bool(templates))
        for types in (tensor for tensor in self._tensors if tensor.name == "token_types.weight"):
            self._keys["tokenizer.ggml.token_type_count"] = types.shape[0]
        if rotated := rotation.rotation_keys({tensor.name: tensor.sources[0].plan for tensor in self._tensors}):
            self._keys |= rotated
            warn(rotation.WARNING)
        if loaded.carried:
            warn(f"The GGUF file holds the language model alone, without {', '.join(loaded.carried_parts)}.")
        if (context := self._layout.settings["context_length"]) == self._layout.window != traits.max_tokens:
            warn(f"llama.cpp ignores this model's sliding window, so the file's context is cut to {context:,} tokens.")

    def write(self, file: Path) -> None:
        sizes = self._write_header(file, self._tensors)
        with file.open("ab") as out, progress.track("Exporting", sum(sizes)) as advance:
            for tensor in self._tensors:
                self._align(out)
                for chunk in tensor.data():
                    advance(out.write(chunk.data))
            self._align(out)

    def _align(self, out: Any) -> None:
        out.write(bytes(-out.tell() % self._gguf.GGUF_DEFAULT_ALIGNMENT))

    def _write_header(self, file: Path, tensors: list[_Tensor]) -> list[int]:
        gguf, layout = self._gguf, self._layout
        writer = gguf.GGUFWriter(file, layout.architecture)
        sizes, weights = [], Counter[str]()
        for tensor in tensors:
            kind = gguf.GGMLQuantizationType[tensor.kind]
            sizes.append(math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind)))
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), sizes[-1], kind)
            weights[tensor.kind] += tensor.kind in GGML_TYPES
        checkpoint = layout.loaded.checkpoint
        named, commonest = checkpoint.record and checkpoint.record.recipe.get("scheme"), weights.most_common(1)[0][0]
        file_types = (f"MOSTLY_{name}" for name in (named, commonest, f"{commonest}_M"))
        general = {
            "general.name": checkpoint.location.name.encode(errors="replace").decode(),
            "general.file_type": int(gguf.LlamaFileType[next(filter(gguf.LlamaFileType.__members__.get, file_types))]),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **source_keys(checkpoint),
        }
        settings = {f"{layout.architecture}.{key}": value for key, value in layout.settings.items()}
        if (
            layout.architecture == "llama"
            and layout.attention.heads * layout.attention.head_dim == layout.settings["embedding_length"]
        ):
            # These are then llama.cpp's defaults, and leaving them out makes room for our own keys.
            del settings["llama.attention.key_length"], settings["llama.attention.value_length"]
        adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        adders[np.int32] = writer.add_int32
        for key, value in (general | settings | self._keys).items():
            adders.get(type(value), writer.add_array)(key, value)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        return sizes


def _tensors(layout: GgufLayout) -> Iterator[_Tensor]:
    """Layers that share a norm give its tensor more than once."""
    loaded, experts = layout.loaded, defaultdict[str, list[nn.Weighted]](list)
    for name, values in layout.constants.items():
        yield from _floats(name, values)
    for module in loaded.network.modules():
        if isinstance(module, nn.Attention):
            for norm in filter(None, (module.spec.query_norm, module.spec.key_norm)):
                yield from _floats(f"{layout.name_of(norm.path)}.weight", norm.weight)
        elif isinstance(module, nn.LayerNorm) and module.path:
            yield from _floats(f"{layout.name_of(module.path)}.weight", module.weight)
            yield from _floats(f"{layout.name_of(module.path)}.bias", module.bias)
        elif isinstance(module, nn.Weighted) and module.path in layout.expert_places:
            experts[layout.name_of(module.path)].append(module)
        elif isinstance(module, nn.Weighted):
            yield from _layer_tensors(layout, module)
    for name, layers in experts.items():
        yield _Tensor(f"{name}.weight", tuple(layer.source for layer in layers), stacked=True)
        if biases := [layer.bias for layer in layers if layer.bias is not None]:
            yield from _floats(f"{name}.bias", np.stack(biases))


def _layer_tensors(layout: GgufLayout, layer: nn.Weighted) -> Iterator[_Tensor]:
    """A layer that no recipe quantizes, such as a router, is float32: with 16 bits llama.cpp would round its input."""
    name, info = layout.name_of(layer.path, layer), layout.loaded.tensors.get(layer.path)
    if info is None or name in _FLOAT_NAMES:
        yield from _floats(f"{name}.weight", effective_weight(layer.weight, layer.plan, 1), layout.order(name))
    elif name != "output" or not info.aliases or layout.mapping.tied_head is False:
        yield _Tensor(f"{name}.weight", (layer.source,), layout.order(name), layer.input_axis == 0)
    yield from _floats(f"{name}.bias", layer.bias, GgufOrder(layout.order(name).rows))


def _floats(name: str, values: np.ndarray | None, order: GgufOrder | None = None) -> Iterator[_Tensor]:
    if values is not None:
        yield _Tensor(name, (InMemoryWeight(values),), order or GgufOrder())
