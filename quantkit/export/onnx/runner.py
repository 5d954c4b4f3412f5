"""An ONNX file as one side of a comparison. ONNX Runtime itself runs it, on the CPU."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.architectures import Architecture
from quantkit.architectures.bert import Bert
from quantkit.backends import Backend, Tensor
from quantkit.base.documents import LFS_POINTER
from quantkit.base.errors import InputError, brief, import_extra, warn
from quantkit.checkpoint.sidecars import inside
from quantkit.data import Inputs
from quantkit.export.folder import SOURCE_KEY
from quantkit.export.foreign import Foreign
from quantkit.export.onnx import files
from quantkit.export.onnx.graph import BOOL, Graph
from quantkit.export.onnx.products import sums_are_exact

_PRODUCTS = ("MatMul", "Gemm", "Conv", "Attention")  # and every operator with one of these in its name
_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}
_OUTPUTS = {"embeddings": ("embeddings", "sentence_embedding", "last_hidden_state", "token_embeddings")}
_PAST = "past_key_values"


def open_onnx(path: Path, name: str, original: Architecture, threads: int) -> Foreign:
    runtime = import_extra("onnxruntime", "onnx", "An ONNX file")
    operators, nbytes, signed, source_hash = _survey(path)
    runner = OnnxRunner(path, original, threads)
    runner.session()
    if signed and source_hash is None and not _sums_are_exact():
        warn(
            "On this CPU, ONNX Runtime's products of uint8 by int8 can saturate. This file has int8 weights, "
            "so it may do better on a CPU with VNNI."
        )
    listed = ", ".join(f"{count} {op}" for op, count in operators.most_common())
    arithmetic = f"the file in ONNX Runtime {runtime.__version__} ({listed or 'no product'}), beside the float model"
    return Foreign(name, nbytes, arithmetic, runner=runner, source_hash=source_hash)


def _survey(path: Path) -> tuple[Counter[str], int, bool, str | None]:
    """Its products by operator, its size with its data files, whether it has int8 weights, and our mark."""
    onnx = files.onnx_package()
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(f"{path}: a Git LFS pointer, not the model. Run `git lfs pull`.")
    if path.stat().st_size >= 2**31:
        raise InputError(f"{path}: larger than the 2 GB that an ONNX file can be.")
    with _blaming(path, "not a whole ONNX model"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
    tensors = model.graph.initializer
    places = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    beside = [inside(path.parent, place, path) for place in sorted(places)]
    if absent := [file.name for file in beside if not file.is_file()]:
        raise InputError(f"{path}: its weights are in {absent[0]}, which is not beside it.")
    counts = Counter(op for op in _operators(model.graph) if op == "QuantizeLinear" or any(p in op for p in _PRODUCTS))
    signed = counts.keys() - {*_PRODUCTS, "MatMulNBits"} and any(
        tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1 for tensor in tensors
    )
    mark = next((entry.value for entry in model.metadata_props if entry.key == SOURCE_KEY), None)
    return counts, sum(file.stat().st_size for file in (path, *beside)), bool(signed), mark


def _operators(graph: Any) -> Iterator[str]:
    """Those of one side of each If."""
    for node in graph.node:
        yield str(node.op_type)
        for attribute in node.attribute:
            if attribute.name == "then_branch":
                yield from _operators(attribute.g)


@contextlib.contextmanager
def _blaming(path: Path, fault: str) -> Iterator[None]:
    """ONNX Runtime's errors have no class in common."""
    try:
        yield
    except (MemoryError, InputError):
        raise
    except Exception as error:
        raise InputError(f"{path}: {fault} ({' '.join(str(error).split())[-300:]}).") from error


def _session(model: Path | bytes, threads: int) -> Any:
    runtime = import_extra("onnxruntime", "onnx", "An ONNX file")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the float model runs in between
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def _sums_are_exact() -> bool:
    onnx, tensors = files.onnx_package(), {}
    g = Graph(tensors.__setitem__)
    nodes = g.finished(g.nodes, sums_are_exact(g), "exact")
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in tensors.items()]
    graph = onnx.helper.make_graph(
        nodes, "probe", [], [onnx.helper.make_tensor_value_info("exact", BOOL, [])], constants
    )
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", files.OPSETS[""])])
    return bool(_session(model.SerializeToString(), 1).run(None, {})[0])


@dataclass(eq=False)
class OnnxRunner:
    """`original` says what the outputs must be, and lends its pooling to a file that ends before that."""

    path: Path
    original: Architecture
    threads: int
    _session: Any = field(default=None, repr=False)
    _checked: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}

    def session(self) -> Any:
        if self._session is None:
            with _blaming(self.path, "ONNX Runtime cannot load it"):
                self._session = _session(self.path, self.threads)
        return self._session

    def outputs(self, ops: Backend, batches: Sequence[Inputs], advance: Callable[[float], None]) -> list[Tensor]:
        results = [self._as_ours(ops, inputs, self._run(inputs)) for inputs in batches]
        if results and not self._checked:
            self._check(ops, batches[0], results[0])
        return results

    def logits(self, ops: Backend, hidden: Tensor) -> Tensor:
        return hidden

    def rest(self) -> None:
        pass

    def _run(self, inputs: Inputs) -> np.ndarray:
        session, first = self.session(), self.original.traits.inputs[0]
        wanted = {each.name: each for each in session.get_inputs()}
        if first not in wanted and len(wanted) == 1:
            inputs, first = dict.fromkeys(wanted, inputs[first]) | _only_mask(inputs), next(iter(wanted))
        if first not in wanted:
            raise self._mismatch(f"it takes {brief(list(wanted))}, and not {first}")
        count, fixed = len(inputs[first]), [*wanted[first].shape, None, None]
        tokens = self.original.traits.inputs[0] == "input_ids"
        # With no mask to hide padding, or with one sample fixed as its batch, it runs them one at a time.
        padded = tokens and "attention_mask" not in wanted and not inputs["attention_mask"].all()
        if count > 1 and (fixed[0] == 1 or padded):
            return _stacked([self._run(_sample(inputs, index)) for index in range(count)])
        if tokens:
            inputs = _token_inputs(inputs, first, fixed[1] if "attention_mask" in wanted else None)
        names = [each.name for each in session.get_outputs()]
        preferred = [name for name in _OUTPUTS.get(self.original.traits.task, ("logits",)) if name in names]
        with _blaming(self.path, "ONNX Runtime cannot run it"):
            feed = {name: self._input(each, inputs, count) for name, each in wanted.items()}
            return np.asarray(session.run([*preferred, *names][:1], feed)[0], np.float32)

    def _input(self, wanted: Any, inputs: Inputs, count: int) -> np.ndarray:
        dtype = _TYPES.get(wanted.type, wanted.type.removeprefix("tensor(").removesuffix(")"))
        if wanted.name.startswith(_PAST):  # a decoder's cache, which starts empty
            return np.zeros([count, *(size if isinstance(size, int) else 0 for size in wanted.shape[1:])], dtype)
        if wanted.name not in inputs:
            raise self._mismatch(f"it takes the input {brief(wanted.name)}")
        return inputs[wanted.name].astype(dtype)

    def _as_ours(self, ops: Backend, inputs: Inputs, output: np.ndarray) -> Tensor:
        """As `Architecture.forward` has it: tokens and frames in one run."""
        network, mask = self.original, inputs.get("attention_mask")
        if output.ndim != 3 or network.traits.task == "tensors":
            return ops.upload(output)
        if mask is None:
            return ops.upload(
                output.reshape(-1, output.shape[2]) if network.traits.task == "speech-ctc" else output[:, 0]
            )
        length = int(mask.sum(axis=1).max())
        if len(output) != len(mask) or output.shape[1] < length:
            raise self._mismatch(f"it gives shape {list(output.shape)} for tokens of shape {list(mask.shape)}")
        rows = ops.upload(output[:, :length][mask[:, :length] == 1])
        if not isinstance(network, Bert) or network.traits.task != "embeddings":
            return rows
        batch = network.prepare(ops, inputs)
        assert batch.sequences is not None
        rows = rows if network.readout.poolings else ops.pool_tokens(rows, batch.sequences, "first")
        return network.finish(ops, rows, batch)

    def _check(self, ops: Backend, inputs: Inputs, result: Tensor) -> None:
        network = self.original
        width = network.head.outputs if network.head else None
        expected = (
            network.forward(ops, network.prepare(ops, inputs)).shape if width is None else (*result.shape[:1], width)
        )
        if tuple(result.shape) != tuple(expected):
            raise self._mismatch(f"its output has shape {list(result.shape)}, not {list(expected)}")
        self._checked = True

    def _mismatch(self, fault: str) -> InputError:
        return InputError(f"{self.path}: not an export of this float model, as {fault}. Check --against.")


def _only_mask(inputs: Inputs) -> Inputs:
    return {name: array for name, array in inputs.items() if name == "attention_mask"}


def _sample(inputs: Inputs, index: int) -> Inputs:
    """One row of a batch, less its padding."""
    length = int(inputs["attention_mask"][index].sum()) if "attention_mask" in inputs else None
    return {name: array[index : index + 1, :length] for name, array in inputs.items()}


def _stacked(outputs: list[np.ndarray]) -> np.ndarray:
    if outputs[0].ndim == 3:
        longest = max(output.shape[1] for output in outputs)
        outputs = [np.pad(output, ((0, 0), (0, longest - output.shape[1]), (0, 0))) for output in outputs]
    return np.concatenate(outputs)


def _token_inputs(inputs: Inputs, first: str, length: object) -> Inputs:
    """With all that exporters ask for, and padded to `length` where that is a fixed number."""
    ids = inputs[first]
    extra = max(length - ids.shape[1], 0) if isinstance(length, int) else 0
    made = {"token_type_ids": np.zeros_like(ids), "position_ids": np.indices(ids.shape)[1]}
    return {name: np.pad(array, ((0, 0), (0, extra))) for name, array in (made | inputs).items()}
