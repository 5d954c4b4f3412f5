"""Tracing a module, and checking its graph against torch: on the example, and at other sizes of each free axis."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from quantkit.architectures.config import Config
from quantkit.architectures.imported.interface import NO_PADDING_KEY
from quantkit.architectures.imported.model import import_graph
from quantkit.architectures.imported.onnx_graph import parse_graph
from quantkit.architectures.model import Model
from quantkit.backends import get_backend, native
from quantkit.base import progress
from quantkit.base.errors import InputError, brief, warn
from quantkit.checkpoint import Checkpoint
from quantkit.checkpoint.onnx_file import serialized
from quantkit.data import Inputs
from quantkit.formats.torch.export import export_graph, run_module
from quantkit.formats.torch.modules import LoadedModule

TOLERANCE = 1e-3  # of an output's largest magnitude
_Axis = tuple[str, int]  # of an input
_Outputs = dict[str, np.ndarray]


def trace(loaded: LoadedModule, checkpoint: Checkpoint, inputs: Inputs, any_size: bool) -> bytes:
    """The module's graph. Its batch axis is free if it can be, and with `any_size` so are its other axes."""
    where, expected = checkpoint.location.weights, run_module(loaded, inputs)
    if not expected:
        raise InputError(f"{type(loaded.module).__name__}.forward returns no tensor.")
    progress.note(f"Tracing {type(loaded.module).__name__} with torch.")
    *earlier, last = dict.fromkeys([8 if any_size else 1, 1, 0])  # how many leading axes to leave free
    for count in (*earlier, last):
        free = {name: range(min(array.ndim, count)) for name, array in inputs.items()}
        with contextlib.suppress(InputError) if count != last else contextlib.nullcontext():
            proto = export_graph(loaded, inputs, list(expected), free, checkpoint.stored)
            model = _as_model(serialized(proto, where), checkpoint)
            if difference := _difference(expected, _run(model, inputs)):
                raise InputError(f"The traced graph differs from the module: {difference}.")
            break
    declared = {each.name: each.type.tensor_type.shape.dim for each in proto.graph.input}
    groups: dict[tuple[int, int], list[_Axis]] = defaultdict(list)  # axes that are resized together
    for name, array in inputs.items():
        for axis, size in enumerate(array.shape):
            groups[axis, size] += [] if declared[name][axis].dim_value else [(name, axis)]
    small = inputs
    for (axis, size), axes in sorted(groups.items()):
        if axes and not _is_free(loaded, model, small, axes, size):
            for name, _ in axes:
                declared[name][axis].dim_value = size
        elif axis == 0 and len(axes) == len(inputs):
            _check_samples_are_independent(model, inputs, expected)
            small = {name: array[:1] for name, array in inputs.items()}
    if loaded.is_transformers and _depends_on_padding(loaded, inputs):
        proto.metadata_props.add(key=NO_PADDING_KEY, value="1")
    return serialized(proto, where)


def _as_model(graph: bytes, checkpoint: Checkpoint) -> Model:
    """The graph with no task, so that it takes and gives the module's own tensors."""
    network, _ = import_graph(parse_graph(graph, checkpoint.location.weights), checkpoint.tensors, Config({}))
    return Model(network, get_backend("reference" if native.unavailable() else "native"))


def _run(model: Model, inputs: Inputs) -> _Outputs:
    return dict(zip((each.name for each in model.network.traits.outputs), model.run_batch(inputs), strict=True))


def _difference(expected: _Outputs, actual: _Outputs) -> str | None:
    """How the first output that differs does so, in words."""
    for name, wanted in expected.items():
        if (found := actual[name]).shape != wanted.shape:
            return f"{brief(name)} has shape {list(found.shape)}, not {list(wanted.shape)}"
        first, second = wanted.astype(np.float64), found.astype(np.float64)
        largest = np.abs(first[np.isfinite(first)]).max(initial=1e-30)
        if not np.allclose(
            second, first, rtol=0, atol=TOLERANCE * largest * (wanted.dtype.kind == "f"), equal_nan=True
        ):
            with np.errstate(all="ignore"):
                return f"{brief(name)} is off by {np.abs(second - first).max() / largest:.2g} of its largest value"
    return None


def _other_sizes(size: int, axis: int, values: int) -> Iterator[int]:
    """Sizes on which a forward pass is likely to take another branch. Large inputs are not made larger."""
    sizes = (1, size + 1) if axis == 0 else (size - 1, size // 2, 3, 2 * size + 1)
    return (each for each in dict.fromkeys(sizes) if 0 < each != size and (each < size or values < 1 << 20))


def _is_free(loaded: LoadedModule, model: Model, inputs: Inputs, axes: list[_Axis], size: int) -> bool:
    """Whether the module takes another size of these axes, and the graph agrees at each one that it takes.

    An export drops the conditions on sizes that the trace relied on, so only running both shows this.
    """
    (first, axis), is_taken = axes[0], False
    for other in _other_sizes(size, axis, inputs[first].size):
        resized = inputs | {name: inputs[name].take(np.arange(other), axis, mode="wrap") for name, _ in axes}
        try:
            expected = run_module(loaded, resized)
        except InputError:
            continue
        with contextlib.suppress(InputError, KeyError):
            if is_taken := not _difference(expected, _run(model, resized)):
                continue
        progress.note(
            f"Axis {axis} of {brief(first)} is fixed at {size}, as the traced graph does not hold for {other}."
        )
        return False
    return is_taken


def _depends_on_padding(loaded: LoadedModule, inputs: Inputs) -> bool:
    """Whether padding changes a text's outputs in spite of the mask, as it does through a convolution."""
    if not {"input_ids", "attention_mask"} <= inputs.keys() <= {"input_ids", "attention_mask", "token_type_ids"}:
        return False
    padded, length = {name: array[-1:] for name, array in inputs.items()}, int(inputs["attention_mask"][-1].sum())
    with contextlib.suppress(InputError):  # it may take one length alone
        alone = run_module(loaded, {name: array[:, :length] for name, array in padded.items()})
        cut = {name: y[tuple(map(slice, alone[name].shape))] for name, y in run_module(loaded, padded).items()}
        return _difference(alone, cut) is not None
    return False


def _check_samples_are_independent(model: Model, inputs: Inputs, together: Mapping[str, np.ndarray]) -> None:
    """It runs the last sample alone: in a causal module, the first time step does not depend on the others either."""
    outputs = [each for each in model.network.traits.outputs if each.batch_axis is not None]
    last = {each.name: together[each.name].take([-1], each.batch_axis) for each in outputs}
    with contextlib.suppress(InputError):
        if not outputs or _difference(last, _run(model, {name: array[-1:] for name, array in inputs.items()})):
            warn(
                "The module does not treat the first axis of its inputs as separate samples, and quantkit splits the "
                "data along that axis. If it counts time steps, trace a module with batch_first=True."
            )
