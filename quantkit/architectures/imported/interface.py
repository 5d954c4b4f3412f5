"""What an imported graph's inputs and outputs mean: its task, and how a batch of that task's samples is fed to it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantkit.architectures.config import Config
from quantkit.architectures.heads import is_multi_label, label_names
from quantkit.architectures.imported.onnx_graph import PROBE_BATCH, Dims, OnnxGraph, dims_of
from quantkit.architectures.pipeline import has_pipeline
from quantkit.architectures.traits import Output, Traits
from quantkit.base.errors import InputError, brief
from quantkit.checkpoint import sidecars
from quantkit.checkpoint.onnx_file import onnx_package

NO_PADDING_KEY = "quantkit.no_padding"  # in the metadata of a graph whose outputs change with masked padding
_PAST = "past_key_values"  # a decoder's KV cache, which is fed empty
# For each kind of sample, the other inputs that follow from it.
_DERIVED_INPUTS = {
    "input_ids": ("attention_mask", "token_type_ids", "position_ids"),
    "pixel_values": ("pixel_mask",),
    "input_values": ("attention_mask",),
}
# For each kind of sample: the ending of transformers' class, its task, and the rank of its first output.
_HEADS = {
    "input_ids": {
        "ForCausalLM|LMHeadModel": ("causal-lm", 3),
        "ForMaskedLM": ("masked-lm", 3),
        "ForTokenClassification": ("token-classification", 3),
        "ForSequenceClassification": ("text-classification", 2),
    },
    "pixel_values": {
        "ForImageClassification(WithTeacher)?": ("image-classification", 2),
        "ForObjectDetection": ("object-detection", 3),
    },
    "input_values": {"ForCTC": ("speech-ctc", 3)},
}
_EMBEDDINGS = {
    "input_ids": {"sentence_embedding": 2, "last_hidden_state": 3, "token_embeddings": 3},
    "pixel_values": {"pooler_output": 2},
}


@dataclass(frozen=True)
class GraphInput:
    name: str
    dtype: np.dtype
    dims: Dims | None

    def checked(self, array: np.ndarray) -> np.ndarray:
        """The array in this input's type, if its shape and values fit."""
        dims = self.dims
        if dims is not None and array.ndim == len(dims) + 1 and len(array) == 1:  # the graph takes one bare sample
            array = array.reshape(array.shape[1:])
        if dims is not None and (
            array.ndim != len(dims) or any(size not in (None, n) for size, n in zip(dims, array.shape, strict=True))
        ):
            form = ", ".join("any" if size is None else str(size) for size in dims)
            raise InputError(f"The input {brief(self.name)} must be of shape [{form}], not {list(array.shape)}.")
        if array.dtype.kind not in "biuf":
            raise InputError(f"The input {brief(self.name)} must hold numbers, not {array.dtype}.")
        with np.errstate(all="ignore"):
            converted = np.asarray(array, self.dtype, order="C")
        if self.dtype.kind in "biu" and array.dtype != self.dtype and (converted != array).any():
            raise InputError(f"The input {brief(self.name)} is {self.dtype}, which cannot hold the values given.")
        return converted


@dataclass(frozen=True)
class Interface:
    traits: Traits
    inputs: tuple[GraphInput, ...]
    outputs: tuple[str, ...]  # those that the task reads
    samples: str | None  # the input that a tokenizer or preprocessor makes; None where all are given as arrays
    fixed_batch: int | None
    padding_id: int = 0

    def feed(self, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The graph's inputs for a batch. One that is smaller than a fixed size is filled with its last sample."""
        arrays = dict(given)
        if self.samples in arrays:
            arrays = self._derived(arrays[str(self.samples)]) | arrays
            if self.samples == "input_ids" and not self.traits.outputs:
                arrays = self._padded(arrays)
        feed = {}
        for each in self.inputs:
            name = self.samples if self.samples and len(self.inputs) == 1 else each.name
            if name not in arrays:
                raise InputError(f"This model needs {', '.join(self.traits.inputs)}, and {brief(name)} is missing.")
            array, batch = arrays[name], self.fixed_batch or 0
            if array.ndim == len(each.dims or ()) > 0 and 0 < len(array) < batch:
                array = array[np.minimum(np.arange(batch), len(array) - 1)]
            feed[each.name] = each.checked(array)
        return feed

    def _derived(self, samples: np.ndarray) -> dict[str, np.ndarray]:
        """The inputs that a batch need not give."""
        if samples.ndim < 2:
            return {}
        if self.samples == "pixel_values":
            dims = next((each.dims for each in self.inputs if each.name == "pixel_mask"), None) or (None,) * 3
            sizes = (fixed or size for fixed, size in zip(dims[1:], samples.shape[2:], strict=False))
            return {"pixel_mask": np.ones((len(samples), *sizes), np.int64)}
        ones = np.ones(samples.shape, np.int64)
        caches = {
            each.name: np.zeros((len(samples), *(size or 0 for size in (each.dims or ())[1:])), each.dtype)
            for each in self.inputs
            if each.name.startswith(_PAST)
        }
        return {"attention_mask": ones, "token_type_ids": 0 * ones, "position_ids": ones.cumsum(axis=1) - 1, **caches}

    def _padded(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The inputs with each text's tokens on the left, in rows of the graph's length if that is fixed."""
        mask = arrays["attention_mask"] != 0
        lengths, dims = mask.sum(axis=1), next(each.dims for each in self.inputs if each.name == "input_ids")
        left = np.arange((dims or (None, None))[-1] or lengths.max()) < lengths[:, None]
        padded = {name: np.zeros(left.shape, np.int64) for name in ("input_ids", "token_type_ids")}
        padded["input_ids"][:] = self.padding_id
        for name, array in padded.items():
            array[left] = arrays[name][mask]
        return arrays | self._derived(padded["input_ids"]) | padded | {"attention_mask": left}


def sample_input(names: Collection[str], config: Config) -> str | None:
    """The input that the model's tokenizer or preprocessor makes, if all the others follow from it."""
    names = [name for name in names if not name.startswith(_PAST)]
    is_timm = isinstance(config.get("pretrained_cfg"), dict)
    if not (config.get("model_type") or is_timm):
        return None
    for first, others in _DERIVED_INPUTS.items():
        if first in names and set(names) <= {first, *others}:
            files = sidecars.VOCABULARY_FILES if first == "input_ids" else sidecars.PROCESSOR_FILES
            has_files = is_timm or (config.folder and sidecars.matching(config.folder, files))
            return first if has_files or _head(config, first) else None
    return "pixel_values" if len(names) == 1 and _head(config, "pixel_values") else None


def _head(config: Config, samples: str) -> tuple[str, int] | None:
    if samples == "pixel_values" and config.get("pretrained_cfg") and config.get("num_classes") != 0:
        return "image-classification", 2
    heads = _HEADS[samples].items()
    return next((head for name in config.classes() for end, head in heads if re.search(f"({end})$", name)), None)


def read_interface(graph: OnnxGraph, config: Config) -> Interface:
    """A graph has its model's task if its inputs and outputs are those of transformers. Otherwise it has `tensors`."""
    helper = onnx_package().helper
    inputs = tuple(
        GraphInput(each.name, helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type), dims_of(each.type))
        for each in graph.inputs
    )
    names = [each.name for each in inputs]
    samples = sample_input(names, config)
    task, outputs = _task(graph, config, samples) if samples else ("tensors", tuple(dict.fromkeys(graph.outputs)))
    batches = {_first_axis(graph, each.name) for each in inputs}
    batch = batches.pop() if len(batches) == 1 else None
    fixed = None if batch is None or all(each.dims and each.dims[0] is None for each in inputs) else batch
    generic = tuple(Output(name, _batch_axis(graph, name, batch)) for name in outputs)
    traits = Traits(
        task,
        (samples,) if samples else tuple(names),
        labels=label_names(config) if samples else (),
        multi_label=is_multi_label(config),
        outputs=generic if task in ("tensors", "object-detection") else (),
        max_batch=fixed,
        has_preprocessor=samples is not None,
    )
    if traits.outputs and (samples == "input_ids" or any(each.batch_axis is None for each in generic)):
        traits = replace(traits, max_batch=1)
    if samples == "input_ids":
        traits = _with_tokens(traits, inputs, config)
        if any(entry.key == NO_PADDING_KEY for entry in graph.model.metadata_props):
            traits = replace(traits, max_batch=1)
    padding_id = config.get("pad_token_id", 0)
    usable = isinstance(padding_id, int) and 0 <= padding_id < (traits.vocabulary or 1)
    return Interface(traits, inputs, outputs, samples, fixed, padding_id if usable else 0)


def _task(graph: OnnxGraph, config: Config, samples: str) -> tuple[str, tuple[str, ...]]:
    """The task, and the outputs that it reads."""
    ranks = {each.name: len(dims_of(each.type) or graph.dims(each.name) or ()) for each in graph.model.graph.output}
    task, rank = _head(config, samples) or ("", 0)
    embeddings = [name for name, wanted in _EMBEDDINGS.get(samples, {}).items() if ranks.get(name) == wanted]
    if embeddings and (not task or "logits" not in ranks or has_pipeline(config)):
        return "embeddings", tuple(embeddings[:1])
    if task == "object-detection" and ranks.get("logits") == ranks.get("pred_boxes") == rank:
        return task, ("logits", "pred_boxes")
    first = "logits" if "logits" in ranks else graph.outputs[0]
    return (
        (task, (first,)) if task not in ("", "object-detection") and ranks[first] == rank else ("tensors", tuple(ranks))
    )


def _first_axis(graph: OnnxGraph, name: str) -> int | None:
    return (graph.example_dims(name) or (None,))[0]


def _batch_axis(graph: OnnxGraph, name: str, batch: int | None) -> int | None:
    """The axis of an output that counts the samples: the one named as the inputs' first, or the one of that size."""
    symbol = next(iter(graph.inputs[0].type.tensor_type.shape.dim), None)
    declared: Any = next(each.type.tensor_type.shape.dim for each in graph.model.graph.output if each.name == name)
    axes = [axis for axis, dim in enumerate(declared) if symbol and dim.dim_param and dim.dim_param == symbol.dim_param]
    fixed = graph.dims(name) or ()
    sizes = graph.example_dims(name) or ()
    axes = axes or [
        axis
        for axis, size in enumerate(sizes)
        if size == batch and not (batch == PROBE_BATCH and fixed[axis : axis + 1] == (size,))
    ]
    return axes[0] if len(axes) == 1 and batch is not None else None


def _with_tokens(traits: Traits, inputs: tuple[GraphInput, ...], config: Config) -> Traits:
    by_name = {each.name: each for each in inputs}
    text = config.section("text_config") if config.get("text_config") else config
    limit = next(
        (text.count(key) for key in ("max_position_embeddings", "n_positions") if (text.get(key) or 0) > 0), None
    )
    return replace(
        traits,
        inputs=("input_ids", "attention_mask", *["token_type_ids"] * ("token_type_ids" in by_name)),
        vocabulary=text.count("vocab_size") if text.get("vocab_size") else None,
        max_tokens=(by_name["input_ids"].dims or (None,))[-1] or limit,
        eos_tokens=config.eos_tokens(),
        labels=() if traits.is_causal_lm or traits.is_masked_lm else traits.labels,
        max_batch=traits.max_batch if "attention_mask" in by_name else 1,  # nothing else hides the padding
    )
