"""An ONNX file as one side of a comparison. ONNX Runtime itself runs it, on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.architectures import Architecture
from quantkit.architectures.heads import TaskHead
from quantkit.architectures.imported.model import ImportedModel
from quantkit.architectures.imported.runtime import new_session
from quantkit.backends import Backend, Tensor, on_backend
from quantkit.base.errors import InputError, as_input_error, brief
from quantkit.data import Inputs
from quantkit.evaluation.runners import Runner

_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}
_OUTPUTS = {"embeddings": ("embeddings", "sentence_embedding", "last_hidden_state", "token_embeddings")}
_PAST = "past_key_values"


@dataclass(eq=False)
class OnnxRunner(Runner):
    """Runs an ONNX file. `original` gives the expected outputs, and pools for a file that ends at hidden states."""

    path: Path
    original: Architecture
    threads: int
    _session: Any = field(default=None, repr=False)
    _checked: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}

    def session(self) -> Any:
        if self._session is None:
            with as_input_error(self.path, "ONNX Runtime cannot load it"):
                self._session = new_session(self.path, self.threads, arena=True)
        return self._session

    def outputs(self, ops: Backend, batches: Sequence[Inputs], advance: Callable[[float], None]) -> list[Tensor]:
        results = [self._unpadded(ops, inputs, self.run(inputs)) for inputs in batches]
        if results and not self._checked:
            self._check(ops, batches[0], results[0])
        return results

    def logits(self, ops: Backend, hidden: Tensor) -> Tensor:
        return hidden

    def release(self) -> None:
        pass

    def run(self, inputs: Inputs) -> np.ndarray:
        """The file's own output for a padded batch."""
        session, first = self.session(), self.original.traits.inputs[0]
        wanted = {each.name: each for each in session.get_inputs()}
        if len(wanted) == 1:  # its one input may have any name
            wanted = {first: next(iter(wanted.values()))}
        if first not in wanted:
            raise self._mismatch(f"it takes {brief(list(wanted))}, and not {first}")
        count, fixed, tokens = len(inputs[first]), [*wanted[first].shape, None, None], first == "input_ids"
        # With no mask to hide padding, or with one sample fixed as its batch, it runs them one at a time.
        padded = tokens and "attention_mask" not in wanted and not inputs["attention_mask"].all()
        if count > 1 and (fixed[0] == 1 or padded):
            return _stacked([self.run(_sample(inputs, index)) for index in range(count)])
        if tokens:
            inputs = _token_inputs(inputs, fixed[1] if "attention_mask" in wanted else None)
        names = [each.name for each in session.get_outputs()]
        preferred = [name for name in _OUTPUTS.get(self.original.traits.task, ("logits",)) if name in names]
        with as_input_error(self.path, "ONNX Runtime cannot run it"):
            feed = {each.name: self._input(name, each, inputs, count) for name, each in wanted.items()}
            return np.asarray(session.run([*preferred, *names][:1], feed)[0], np.float32)

    def _input(self, name: str, wanted: Any, inputs: Inputs, count: int) -> np.ndarray:
        dtype = _TYPES.get(wanted.type, wanted.type.removeprefix("tensor(").removesuffix(")"))
        if name.startswith(_PAST):  # a decoder's cache, which starts empty
            return np.zeros([count, *(size if isinstance(size, int) else 0 for size in wanted.shape[1:])], dtype)
        if name not in inputs:
            raise self._mismatch(f"it takes the input {brief(name)}")
        return inputs[name].astype(dtype)

    def _unpadded(self, ops: Backend, inputs: Inputs, output: np.ndarray) -> Tensor:
        """The output as `Architecture.forward` gives it: tokens or frames packed, with no padding."""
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
        task_head = next((module for module in network.modules() if isinstance(module, TaskHead)), None)
        if task_head is None or network.traits.task != "embeddings":
            return rows
        return task_head.forward(ops, rows, network.prepare(ops, inputs))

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


class ImportedRunner(OnnxRunner):
    """Runs an ONNX file that has the inputs and outputs of an imported float model's own graph."""

    original: ImportedModel

    def outputs(self, ops: Backend, batches: Sequence[Inputs], advance: Callable[[float], None]) -> list[Tensor]:
        results = []
        for inputs in batches:
            batch = self.original.prepare(ops, inputs)
            values = tuple(on_backend(ops, value) for value in self._run_graph(batch.values))
            results.append(self.original.task_outputs(ops, batch, values))
        return results

    def run(self, inputs: Inputs) -> np.ndarray:
        return self._run_graph(self.original.interface.feed(inputs))[0]

    def _run_graph(self, feed: Inputs) -> list[np.ndarray]:
        session = self.session()
        inputs = self._matched("takes", list(feed), [each.name for each in session.get_inputs()])
        if len(inputs) != len(session.get_inputs()):
            raise self._mismatch(f"it takes more inputs than {brief(list(feed))}")
        outputs = self._matched("gives", self.original.interface.outputs, [each.name for each in session.get_outputs()])
        with as_input_error(self.path, "ONNX Runtime cannot run it"):
            return list(session.run(outputs, dict(zip(inputs, feed.values(), strict=True))))

    def _matched(self, verb: str, wanted: Sequence[str], found: Sequence[str]) -> Sequence[str]:
        """The file's names for these inputs or outputs. A single one may have any name."""
        if len(wanted) == len(found) == 1:
            return found
        if not set(wanted) <= set(found):
            raise self._mismatch(f"it {verb} {brief(list(found))}, and not {brief(list(wanted))}")
        return wanted


def _sample(inputs: Inputs, index: int) -> Inputs:
    """One row of a batch, without its padding."""
    length = int(inputs["attention_mask"][index].sum()) if "attention_mask" in inputs else None
    return {name: array[index : index + 1, :length] for name, array in inputs.items()}


def _stacked(outputs: list[np.ndarray]) -> np.ndarray:
    if outputs[0].ndim == 3:
        longest = max(output.shape[1] for output in outputs)
        outputs = [np.pad(output, ((0, 0), (0, longest - output.shape[1]), (0, 0))) for output in outputs]
    return np.concatenate(outputs)


def _token_inputs(inputs: Inputs, length: object) -> Inputs:
    """The inputs with token types and position ids added, and padded to `length` if that is fixed."""
    ids = inputs["input_ids"]
    extra = max(length - ids.shape[1], 0) if isinstance(length, int) else 0
    made = {"token_type_ids": np.zeros_like(ids), "position_ids": np.indices(ids.shape)[1]}
    return {name: np.pad(array, ((0, 0), (0, extra))) for name, array in (made | inputs).items()}
