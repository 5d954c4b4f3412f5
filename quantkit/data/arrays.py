"""Reads an .npz file of model inputs one row at a time. Nothing in it is unpickled."""

from __future__ import annotations

import math
import warnings
import zipfile
from collections.abc import Collection, Generator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import EllipsisType
from typing import IO

import numpy as np

from quantkit.architectures.traits import Traits
from quantkit.base import limits
from quantkit.base.errors import InputError, brief, check_keys
from quantkit.data.options import DataOptions
from quantkit.data.readers.columns import declined
from quantkit.data.readers.labels import count_unlabelled, label_parser
from quantkit.data.readers.text import open_binary
from quantkit.data.samples import DECODER_IDS, DECODER_MASK, Inputs, Sample
from quantkit.data.stream import ReadLog

_LABELS = ("labels", "label")
_TOKENS = ("input_ids", "token_type_ids", "attention_mask")
_RANKS = {"pixel_values": 4, "input_values": 2, "input_features": 3} | dict.fromkeys(_TOKENS, 2)
_IGNORED = -100  # transformers' label for a token that is not a target


@contextmanager
def _as_input_error(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy remarks on headers that old versions wrote.
            yield
    except InputError:
        raise
    except Exception as error:  # zipfile, its decompressors and NumPy's header parser each have their own.
        raise InputError(
            f"{path}: not a readable .npz file ({brief(str(error))}). Save it with numpy.savez."
        ) from error


class _Array:
    def __init__(self, file: IO[bytes], path: Path, name: str) -> None:
        self._file, self._path, self.where = file, path, f"{path}: array {brief(name)}"
        first = np.lib.format.read_magic(file) == (1, 0)
        if int.from_bytes(file.peek(4)[: 2 if first else 4], "little") > 10_000:  # type: ignore[attr-defined]
            raise InputError(f"{self.where} has a header that is too long. Save it with numpy.savez.")
        read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        self.shape, self._fortran_order, self.dtype = read_header(file)
        if self.dtype.kind not in "biufU":
            raise InputError(f"{self.where} holds {self.dtype}, and pickled objects are never loaded. Save numbers.")
        if not 1 <= len(self.shape) <= limits.TENSOR_RANK or min(self.shape) < 1 or not self.dtype.itemsize:
            raise InputError(f"{self.where} has shape {brief(self.shape)}. Its first axis must count the samples.")
        if math.prod(self.shape[0 if self._fortran_order else 1 :]) * self.dtype.itemsize > limits.ARRAY_ROW_BYTES:
            raise InputError(
                f"{self.where} is over the limit of {limits.ARRAY_ROW_BYTES:,} bytes read at once. "
                "Put samples along its first axis, in C order."
            )

    def __iter__(self) -> Iterator[np.ndarray]:
        if self._fortran_order:
            yield from self._read(self.shape[::-1]).T
        else:
            yield from (self._read(self.shape[1:]) for _ in range(self.shape[0]))

    def _read(self, shape: tuple[int, ...]) -> np.ndarray:
        with _as_input_error(self._path):
            return np.frombuffer(self._file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


@contextmanager
def _opened(path: Path, traits: Traits, options: DataOptions) -> Iterator[dict[str, _Array]]:
    """Open the arrays, keyed by the names of the model's inputs and by "label"."""
    with ExitStack() as stack:
        with _as_input_error(path):
            archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(open_binary(path))))
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            members = _roles(members, path, traits, options)
            arrays = {
                role: _Array(stack.enter_context(archive.open(name)), path, role) for role, name in members.items()
            }
        _check_shapes(arrays, traits)
        yield arrays


def _roles(members: dict[str, str], path: Path, traits: Traits, options: DataOptions) -> dict[str, str]:
    flag = options.label_column
    labels = [members.pop(name) for name in (str(flag), *_LABELS) if name in members and name not in traits.inputs]
    if flag is not None and not declined(flag) and labels[:1] != [f"{flag}.npy"]:
        raise InputError(f"--label-column: {path} has no array {brief(flag)}.")
    if len(members) == 1 and not set(members) & {*traits.inputs, *(() if traits.outputs else _RANKS)}:
        members = dict.fromkeys(traits.inputs[:1], *members.values())
    for name in traits.inputs if traits.outputs and traits.takes_raw_tensors else traits.inputs[:1]:
        if name not in members:
            raise InputError(f"{path}: has no array {brief(name)}, only {brief(sorted(members))}.")
    check_keys(str(path), members, dict.fromkeys((*traits.inputs, *_TOKENS[1:], _LABELS[0])))
    used = {name: member for name, member in members.items() if name in (*traits.inputs, "attention_mask")}
    return used | ({"label": labels[0]} if labels and not declined(flag) else {})


def _check_shapes(arrays: dict[str, _Array], traits: Traits) -> None:
    main = arrays[traits.inputs[0]]
    for name, array in arrays.items():
        if traits.outputs and array.shape[0] == main.shape[0] and (name == "label" or array.dtype.kind != "U"):
            continue  # an imported graph checks its own inputs, whatever their names
        per_token = name in _TOKENS or (name == "label" and traits.predicts_each_token)
        if array.shape[0] != main.shape[0] or (per_token and array.shape != main.shape[: len(array.shape) + 1]):
            raise InputError(f"{array.where} has shape {array.shape}, which does not fit the inputs' {main.shape}.")
        if name in _RANKS and len(array.shape) != _RANKS[name]:
            raise InputError(f"{array.where} must have {_RANKS[name]} axes, samples first, not shape {array.shape}.")
        if (name != "label" or per_token) and array.dtype.kind == "U":
            raise InputError(f"{array.where} must hold numbers, not text.")
        if name in _TOKENS[:2] and array.dtype.kind not in "iu":
            raise InputError(f"{array.where} must hold integers, not {array.dtype}.")
        if name == "pixel_values" and array.dtype.kind != "f":
            raise InputError(f"{array.where} must hold normalized floats, not {array.dtype}. Or give image files.")


def array_names(path: Path, options: DataOptions, inputs: Collection[str]) -> list[str]:
    """The names of a file's arrays, without that of its labels unless it is among `inputs`."""
    with _as_input_error(path), open_binary(path) as file, zipfile.ZipFile(file) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
    return [name for name in names if name in inputs or name not in (str(options.label_column), *_LABELS)]


def count_rows(path: Path, traits: Traits, options: DataOptions) -> int:
    with _opened(path, traits, options) as arrays:
        return arrays[traits.inputs[0]].shape[0]


def read_arrays(
    path: Path, traits: Traits, options: DataOptions, log: ReadLog, raw_labels: bool = False
) -> Generator[Sample, None, None]:
    """With `raw_labels`, each sample's label is its part of that array, whatever it holds."""
    parse_label, _ = label_parser(traits, options)
    uses_labels = traits.is_classifier or traits.is_speech_recognizer
    with _opened(path, traits, options) as arrays:
        if "label" in arrays:
            log.flags_used.update(("label_column", "labels") if uses_labels else ("label_column",))
            if traits.predicts_each_token and not (traits.is_causal_lm or traits.is_masked_lm):
                log.warn("its labels are not compared with the model's. They only say which tokens are scored.")
            elif not (uses_labels or raw_labels or traits.predicts_each_token):
                hint = " For a classifier's accuracy, give `eval` --task classification." * traits.takes_raw_tensors
                log.warn(
                    f"its labels are not used: for {traits.task}, only the two models' outputs are compared.{hint}"
                )
        for number, values in enumerate(zip(*arrays.values(), strict=True), 1):
            row, where = dict(zip(arrays, values, strict=True)), f"{path}, row {number}"
            given = row.pop("label", None)
            kept = row.pop("attention_mask") != 0 if "attention_mask" in row and not traits.outputs else ...
            target = row.pop(DECODER_IDS, None) if traits.decoding else None
            target_mask = row.pop(DECODER_MASK, None) if traits.decoding else None
            inputs = {name: _input(value[kept], where, bool(traits.outputs)) for name, value in row.items()}
            if target is not None:
                inputs[DECODER_IDS] = _decoder_ids(target, target_mask, where)
            scored, label = None, given if raw_labels else None
            if "input_ids" in inputs and not traits.outputs:
                _check_tokens(inputs, traits, where)
                scored = _targets(inputs["input_ids"], given, kept, traits, options)
            if not inputs[traits.inputs[0]].size or (scored is not None and not scored.any()):
                log.skipped["rows with nothing to score"] += 1
                continue
            if given is not None and uses_labels:
                with _as_input_error(path):
                    label = count_unlabelled(parse_label(given.tolist(), where), given.tolist(), log)
            log.update_hash(
                *(part for name in sorted(inputs) for part in (name, inputs[name].shape, inputs[name])), scored
            )
            yield Sample(inputs, scored=scored, label=label, display=f"row {number}")


def _decoder_ids(ids: np.ndarray, mask: np.ndarray | None, where: str) -> np.ndarray:
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or (mask is not None and mask.shape != ids.shape):
        raise InputError(f"{where}: {DECODER_IDS} must be a row of integers, and {DECODER_MASK} as long.")
    return (ids if mask is None else ids[mask != 0]).astype(np.int64)


def _input(value: np.ndarray, where: str, keeps_integer_type: bool) -> np.ndarray:
    whole = value.dtype.newbyteorder("=") if keeps_integer_type else np.int64
    with np.errstate(all="ignore"):
        value = np.array(value, np.float32 if value.dtype.kind == "f" else whole, order="C")
    if not np.isfinite(value).all():
        raise InputError(f"{where}: holds values that are not finite in float32.")
    return value


def _check_tokens(inputs: Inputs, traits: Traits, where: str) -> None:
    ids = inputs["input_ids"]
    if ids.size and (ids.min() < 0 or ids.max() >= (traits.vocabulary or 2**31)):
        raise InputError(f"{where}: token ids run from {ids.min()} to {ids.max()}, outside the model's vocabulary.")
    if traits.max_tokens is not None and len(ids) > traits.max_tokens:
        raise InputError(f"{where}: {len(ids):,} tokens are past the model's {traits.max_tokens:,} positions.")


def _targets(
    ids: np.ndarray, labels: np.ndarray | None, kept: np.ndarray | EllipsisType, traits: Traits, options: DataOptions
) -> np.ndarray | None:
    if not traits.predicts_each_token:
        return None
    scored = np.arange(len(ids)) > (options.min_context if traits.is_causal_lm else -1)
    return scored if labels is None else scored & (labels[kept] != _IGNORED)
