"""Resolving a path or a hub id to a model's weights and config folder."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from quantkit.base.documents import read_json_object
from quantkit.base.errors import InputError, QuantkitError, brief, suggestion, warn
from quantkit.base.paths import user_path
from quantkit.checkpoint import hub
from quantkit.checkpoint.borrowing import completed_folder
from quantkit.checkpoint.lora_config import ADAPTER_CONFIG, MERGE_WITH_PEFT, LoraConfig
from quantkit.checkpoint.onnx_file import is_onnx
from quantkit.checkpoint.sidecars import inside

INDEX_SUFFIX = ".safetensors.index.json"
QUANTIZED_STEM = "quantized"
_GENERIC_STEMS = (QUANTIZED_STEM, "model")
_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_HUB_PATH = re.compile(r"\w[\w.-]{0,95}(/\w[\w.=+-]{0,95}){2,16}", re.ASCII)  # org/name/path
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_FILE_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+$")


@dataclass(frozen=True)
class Location:
    weights: Path  # a safetensors file, a shard index or an ONNX file
    folder: Path | None  # where the config and the tokenizer are
    name: str
    hub_id: str | None = None
    revision: str | None = None  # the commit that the hub gave
    borrowed: bool = False  # whether `folder` has files from `--config`
    adapter: Location | None = None  # a LoRA adapter that is merged into `weights`


def locate(
    model: str | Path,
    revision: str | None = None,
    config: str | Path | None = None,
    adapter: str | Path | Location | None = None,
) -> Location:
    """`model` is a file, a shard index, a folder or a hub id. `config` is a folder or hub id to borrow files from.

    A `model` that is an adapter gives its base's location, with itself as the `adapter`.
    """
    location = _find(model, revision)
    if _is_adapter(location.weights):
        if adapter is not None:
            raise InputError(f"{model}: an adapter itself. With --adapter, give the base model.")
        if others := sorted(location.weights.parent.glob(f"*/{ADAPTER_CONFIG}")):
            warn(f"{others[0].parent}: this adapter is not applied. Only the one in {location.weights.name} is.")
        location = replace(_base_of(location), name=location.name, adapter=location)
    elif adapter is not None:
        found = adapter if isinstance(adapter, Location) else locate_adapter(adapter)
        location = replace(location, name=f"{location.name}-{found.name}", adapter=found)
    elif beside := _adapter_in(location.weights.parent):
        warn(
            f"{beside}: this adapter is not applied, so the model is the base in {location.weights.name} alone. "
            "To include it, name it with --adapter."
        )
    return location if config is None else with_borrowed(location, location.folder or location.weights.parent, config)


def locate_adapter(adapter: str | Path, revision: str | None = None) -> Location:
    """`adapter` is a folder, a file or a hub id."""
    path, name = user_path(adapter), _ADAPTER_FILES[0]
    if adapter != "" and os.path.isdir(path):  # noqa: PTH112 - it takes any string
        adapter = _adapter_in(path) or path
    elif adapter != "" and not os.path.exists(path) and not str(adapter).endswith(".safetensors"):  # noqa: PTH110
        adapter = f"{_as_hub_id(adapter)}/{name}"
    location = _find(adapter, revision)
    if not _is_adapter(location.weights):
        raise InputError(f"{location.weights}: not an adapter as peft saves it, which is {name} and {ADAPTER_CONFIG}.")
    return location


def _base_of(adapter: Location) -> Location:
    config = LoraConfig.read(adapter.weights.with_name(ADAPTER_CONFIG))
    advice = "Give the base as the model, and this adapter with --adapter."
    if (name := config.text("base_model_name_or_path")) is None:
        raise InputError(f"{config.file}: names no base model. {advice}")
    try:
        base = _find(name, None if os.path.exists(name) else config.text("revision"))  # noqa: PTH110
    except InputError as error:
        raise InputError(f"{config.file}: its base model was not found. {error} {advice}") from error
    if _is_adapter(base.weights):
        raise InputError(f"{config.file}: its base, {brief(name)}, is an adapter too. {MERGE_WITH_PEFT}")
    return base


def _find(model: str | Path, revision: str | None) -> Location:
    if model == "":  # as an unset variable gives, and which Path takes for the current folder
        raise InputError("The model's name is empty. Give a file, a folder or a hub id.")
    path = user_path(model)
    if os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it takes any string
        if revision is not None:
            raise InputError(f"{model}: --revision is for hub ids, and this is a local path.")
        location = _local(path)
    else:
        hub_id = _as_hub_id(model)
        try:
            fetched = hub.download(hub_id, revision, weights=True)
        except QuantkitError as error:  # a mistyped folder looks like an id
            raise type(error)(f"{error}{_similar_name(path) if revision is None else ''}") from error
        location, parts = _local(fetched), hub_id.split("/")
        snapshot = (fetched, *fetched.parents)[len(parts[2:])]
        name = "-".join(parts[1:] or parts).removesuffix(INDEX_SUFFIX).removesuffix(".safetensors")
        name = name.removesuffix(".onnx").removesuffix("-onnx-model").removesuffix("-adapter_model")
        location = replace(location, name=name, hub_id=hub_id, revision=snapshot.name)
    return location


def with_borrowed(location: Location, own: Path | None, config: str | Path) -> Location:
    """The location with the files that the folder `own` lacks taken from `config`, a folder or a hub id."""
    return replace(location, folder=completed_folder(own, _config_folder(config)), borrowed=True)


def physical(path: Path) -> Path:
    """Resolve symlinks in the path's folders, but not in its last part, since the config lies beside the link."""
    return path.parent.resolve() / path.name


def is_hub_path(model: str | Path) -> bool:
    """Whether `model` reads as org/name/path, and is not a local path."""
    return isinstance(model, str) and bool(_HUB_PATH.fullmatch(model)) and not os.path.exists(Path(model).parts[0])  # noqa: PTH110


def _as_hub_id(model: str | Path) -> str:
    text, path = str(model), Path(model)
    whole = _HUB_ID.fullmatch(text) and not text.lower().endswith(_FILE_SUFFIXES)
    if isinstance(model, Path) or not (whole or is_hub_path(model)):
        raise InputError(f"{model}: no such file or folder.{_similar_name(path)}")
    return text


def _similar_name(path: Path) -> str:
    return suggestion(path.name, os.listdir(path.parent) if os.path.isdir(path.parent) else [])  # noqa: PTH112, PTH208


def _config_folder(config: str | Path) -> Path:
    path = user_path(config)
    if not os.path.exists(path):  # noqa: PTH110
        path = hub.download(_as_hub_id(config), None, weights=False)
    folder = path.parent if path.name == "config.json" else path
    if not (folder / "config.json").is_file():
        raise InputError(f"{config}: --config needs a folder or hub id that has a config.json.")
    return folder.resolve()


def _local(path: Path) -> Location:
    weights = physical(_weights_in(path) if path.is_dir() else path)
    if not weights.is_file():
        raise InputError(f"{path}: not a regular file.")
    stem = weights.name.removesuffix(INDEX_SUFFIX) if weights.name.endswith(INDEX_SUFFIX) else weights.stem
    if _SHARD_NUMBER.search(stem):
        stem = _SHARD_NUMBER.sub("", stem)
        if (index := weights.with_name(stem + INDEX_SUFFIX)).is_file():
            raise InputError(f"{path}: this is one shard of a model. Give its folder, or {index.name}.")
    if weights.suffix.lower() == ".gguf":
        raise InputError(f"{path}: a GGUF file, which only `eval`, `run` and `bench` take. Give its safetensors model.")
    if weights.name == _ADAPTER_FILES[1]:
        raise _pickle_error(weights)
    places = _symlink_folders(weights)
    if is_onnx(weights) and weights.parent.name == "onnx":  # where optimum and the hub's repositories keep it
        places.append(weights.parent.parent)
    folder = next((place for place in places if (place / "config.json").is_file()), None)
    is_generic = stem in (*_GENERIC_STEMS, "adapter_model")
    return Location(weights, folder, _folder_name(folder or weights.parent) if is_generic else stem)


def _symlink_folders(file: Path) -> list[Path]:
    """A file's folder, followed by the folders along its chain of symlinks."""
    places = [file.parent]
    while file.is_symlink():
        file = physical(file.parent / file.readlink())
        places.append(file.parent)
    return places


def _folder_name(folder: Path) -> str:
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name or "model"


def _weights_in(folder: Path) -> Path:
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    usual = [name for stem in _GENERIC_STEMS for name in (stem + ".safetensors", stem + INDEX_SUFFIX) if name in names]
    if not (usual and usual[0].startswith(QUANTIZED_STEM)) and (named := _named_by_config(folder)):
        usual = [named, *(name for name in usual if name != named)]
    if usual[1:]:
        warn(
            f"{folder}: holds both {usual[0]} and {usual[1]}, and only {usual[0]} is read"
            f"{'' if usual[0].startswith(QUANTIZED_STEM) else ', as in transformers'}. Name the other if you mean it."
        )
    if usual:
        return folder / usual[0]
    found = [name for name in names if name.endswith(INDEX_SUFFIX)]
    found = found or [name for name in names if name.lower().endswith(".safetensors")]
    if any(_SHARD_NUMBER.search(Path(name).stem) for name in found):
        raise InputError(f"{folder}: holds shards, but not their index (model{INDEX_SUFFIX}).")
    found = found or [name for name in hub.USUAL_ONNX if (folder / name).is_file()][:1]
    found = found or [name for name in names if is_onnx(folder / name)]
    if len(found) > 1:
        raise InputError(f"{folder}: holds several models ({', '.join(found[:4])}). Name the file that you mean.")
    if found:
        return folder / found[0]
    if pickles := [name for name in names if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]:
        raise _pickle_error(folder / pickles[0])
    raise InputError(f"{folder}: holds no safetensors file, and no ONNX file.")


def _named_by_config(folder: Path) -> str | None:
    """The weights that a config's `transformers_weights` names, which transformers prefers to the usual ones."""
    with contextlib.suppress(InputError):  # a bad config is refused where it is used
        name = read_json_object(folder / "config.json").get("transformers_weights")
        return name if name and inside(folder, name, folder).is_file() else None
    return None


def _adapter_in(folder: Path) -> Path | None:
    return next((folder / name for name in _ADAPTER_FILES if (folder / name).is_file()), None)


def _is_adapter(weights: Path) -> bool:
    is_alone = weights.name.startswith("adapter") or not weights.with_name("config.json").is_file()
    return is_alone and weights.with_name(ADAPTER_CONFIG).is_file()


def _pickle_error(file: Path) -> InputError:
    return InputError(f"{file.parent}: {file.name} is a pickle, which quantkit never loads. Convert it to safetensors.")
