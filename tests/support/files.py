"""Safetensors files made byte by byte, for what no careful writer would produce."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file


def write_raw(path, header, data=b"", padding=0):
    text = (header if isinstance(header, bytes) else json.dumps(header).encode()) + b" " * padding
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}


def write_tensors(path, tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: np.require(array, requirements="C") for name, array in tensors.items()}, path)
    return path


def edit_tensors(folder, change):
    """`change` edits the dict of a model's tensors in place."""
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    write_tensors(folder / "model.safetensors", tensors)


def shard(folder, count=2):
    """Turn a folder's model.safetensors into shards, and return the index's path."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        write_tensors(folder / file, {name: tensors[name] for name in tensors if weight_map[name] == file})
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
