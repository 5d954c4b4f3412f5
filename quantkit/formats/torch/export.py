"""Tracing a module with torch's ONNX exporter, into a graph whose weights are the checkpoint's tensors by name."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import io
import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from quantkit.architectures.weights import unwrapped
from quantkit.base.errors import InputError, brief, import_extra
from quantkit.checkpoint.onnx_file import WEIGHTS_KEY, constants_to_initializers
from quantkit.checkpoint.stored import FLOAT_DTYPES, StoredTensor
from quantkit.data import Inputs
from quantkit.formats.torch.modules import LoadedModule, float32_values, quietly, torch_package

OPSET = 21
_MAX_UNMATCHED_SHARE = 0.02  # of the parameters; the graph keeps these itself, in float


def named_outputs(loaded: LoadedModule, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Run the module. Its tensors are named by their keys or fields, or else `output`, or `output_0` and so on."""
    if not loaded.is_transformers:
        found = dict(_tensors_in(loaded.module(**inputs), ""))
        return {f"{name}_output" if name in inputs else name: tensor for name, tensor in found.items()}
    has_cache = hasattr(loaded.module.config.get_text_config(), "use_cache") and "use_cache" in loaded.parameters
    result = loaded.module(**inputs, **({"use_cache": False} if has_cache else {}), return_dict=True)
    found = {name: value for name, value in result.items() if torch_package().is_tensor(value)}
    # transformers adds hidden states to a head's outputs, and a pooler that is often untrained to a text encoder's.
    wanted: tuple[str, ...] = ("logits", "pred_boxes", "pred_masks") if "logits" in found else ()
    wanted = wanted or (("last_hidden_state",) if "input_ids" in inputs else ())
    return {name: found[name] for name in wanted if name in found} or found


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if torch_package().is_tensor(value):
        yield name or "output", value
    elif hasattr(value, "_asdict"):  # a named tuple
        yield from _tensors_in(value._asdict(), name)
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _tensors_in(item, f"{name or 'output'}_{index}")
    elif isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        for key, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from _tensors_in(item, f"{name}_{key}" if name else str(key))


def run_module(loaded: LoadedModule, inputs: Inputs) -> dict[str, np.ndarray]:
    torch = torch_package()
    # torch's attention fast path turns padding into zeros, which neither training nor any export does.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with quietly("Running the module on the first samples"), torch.no_grad():
            outputs = named_outputs(loaded, {name: torch.tensor(array) for name, array in inputs.items()})
            return {name: tensor.detach().numpy() for name, tensor in outputs.items()}
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def export_graph(
    loaded: LoadedModule,
    inputs: Inputs,
    outputs: Sequence[str],
    free_axes: Mapping[str, Sequence[int]],
    tensors: Mapping[str, StoredTensor],
) -> Any:
    """The module's ModelProto, as `checkpoint.onnx_file` describes it. torch fixes any of `free_axes` that it must."""
    torch, optimizer = torch_package(), import_extra("onnxscript.optimizer", "torch", "Tracing a model")

    class Positional(torch.nn.Module):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.module = loaded.module

        def forward(self, *values: Any) -> tuple[Any, ...]:
            return tuple(named_outputs(loaded, dict(zip(inputs, values, strict=True))).values())

    shapes = tuple(dict.fromkeys(free_axes.get(name, ()), torch.export.Dim.AUTO) for name in inputs)
    # A failed export prints the whole partial graph.
    with (
        quietly("Tracing it with torch's ONNX exporter"),
        contextlib.redirect_stderr(io.StringIO()),
        _recurrent_layers_of_any_length(loaded.module),
    ):
        program = torch.onnx.export(
            Positional().eval(),
            tuple(map(torch.tensor, inputs.values())),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=(shapes,) if any(shapes) else None,
            opset_version=OPSET,
            dynamo=True,
            optimize=False,  # it would fold the weights into new ones, which the checkpoint does not have
            verbose=False,
        )
        graph = program.model.graph
        names = _tensor_names(
            loaded, {name: value.const_value.numpy() for name, value in graph.initializers.items()}, tensors
        )
        for name in names:
            weight = graph.initializers.pop(name)
            weight.const_value = None
            graph.inputs.append(weight)
        optimizer.optimize(program.model)
        program.model.metadata_props[WEIGHTS_KEY] = json.dumps(names, separators=(",", ":"))
        model = program.model_proto
    constants_to_initializers(model.graph)
    for node in model.graph.node:
        node.ClearField("name")
    return model


@contextlib.contextmanager
def _recurrent_layers_of_any_length(module: Any) -> Iterator[None]:
    """Keep LSTMs and GRUs as loops in the exporter's second pass, which would unroll them and fix the length."""
    with contextlib.ExitStack() as stack:
        if any(isinstance(each, torch_package().nn.RNNBase) for each in module.modules()):
            patches = importlib.import_module("torch.export._patches")
            stack.enter_context(patches.register_lstm_while_loop_decomposition())
            stack.enter_context(patches.register_gru_while_loop_decomposition())
        yield


def _tensor_names(
    loaded: LoadedModule, initializers: Mapping[str, np.ndarray], tensors: Mapping[str, StoredTensor]
) -> dict[str, str]:
    """The checkpoint's name for each initializer that it holds. Values decide, as transformers renames as it loads."""
    by_content: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.dtype in FLOAT_DTYPES:
            by_content[_content(float32_values(tensor))].append(name)
    parameters = {name for name, _ in loaded.module.named_parameters(remove_duplicate=False)}
    names: dict[str, str] = {}
    unmatched = {}
    for key, values in initializers.items():
        own = key.removeprefix("module.")
        if own in loaded.uninitialized:
            raise InputError(f"The checkpoint lacks {brief(own)}, which {type(loaded.module).__name__} needs.")
        if equal := by_content.get(_content(values)):
            names[key] = max(equal, key=functools.partial(_likeness, own, set(names.values()) if equal[1:] else ()))
        elif own in parameters:
            unmatched[own] = values.size
    if sum(unmatched.values()) > _MAX_UNMATCHED_SHARE * sum(math.prod(each.shape) for each in tensors.values()):
        raise InputError(
            f"The module rearranges tensors on loading, such as {brief(max(unmatched, key=unmatched.__getitem__))}, "
            "so its graph cannot name the checkpoint's."
        )
    return names


def _content(values: np.ndarray) -> tuple[Any, ...]:
    return (
        values.dtype,
        values.shape,
        xxhash.xxh3_128_digest(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data),
    )


def _likeness(parameter: str, taken: Collection[str], stored: str) -> tuple[bool, bool, bool]:
    """How well a name fits, among tensors of equal values, as untrained or tied ones are."""
    own, other = unwrapped(parameter), unwrapped(stored)
    return own == other, own.endswith(other) or other.endswith(own), stored not in taken
