"""The readers of what other tools write: GGUF models, quantized checkpoints and LoRA adapters."""

from __future__ import annotations

import json
import re
from pathlib import Path
from random import Random

import numpy as np
from safetensors.numpy import load_file, save_file

import quantkit
from fuzzing import mutations
from fuzzing.target import Target, existing
from support import tiny

_PROJECTION = "model.layers.0.self_attn.o_proj"


def _llama(folder: Path, **sizes: int) -> Path:
    return tiny.write_model("llama", folder, num_hidden_layers=1, **sizes)


def _run(model: Path) -> None:
    quantkit.load(model, threads=1)([[5, 6, 7]])


def _of_gguf_header(data: bytes, random: Random) -> bytes:
    """Settings and tensor descriptions are a small part of the file, so bytes near their names are written over."""
    places = [found.start() for found in re.finditer(rb"llama\.|tokenizer\.|\.weight", data[:20_000])]
    at = min(random.choice(places) + random.randrange(48), len(data) - 8)
    return data[:at] + mutations.of_bytes(data[at : at + 8], random)[:8].ljust(8, b"\0") + data[at + 8 :]


def gguf_model(folder: Path) -> Target:
    """A file that runs by itself, with no float model beside it."""
    model = _llama(folder / "float", hidden_size=256, intermediate_size=256)
    files = [
        quantkit.quantize(model, folder / f"{name}.gguf", scheme=name, preset="plain") for name in ("Q4_K_M", "Q8_0")
    ]
    model.rename(folder / "moved")
    return Target(existing(*files), _run, _of_gguf_header)


def _packed_checkpoint(folder: Path, method: str) -> Path:
    """One layer of random 4-bit values, in the shapes of GPTQ or of AWQ."""
    tensors, random = load_file(_llama(folder) / "model.safetensors"), np.random.default_rng(0)
    outputs, inputs = tensors.pop(f"{_PROJECTION}.weight").shape
    shapes = {"qweight": (inputs // 8, outputs) if method == "gptq" else (inputs, outputs // 8)}
    for name, shape in (shapes | {"qzeros": (inputs // 32, outputs // 8)}).items():
        tensors[f"{_PROJECTION}.{name}"] = random.integers(2**31, size=shape, dtype=np.int32)
    tensors[f"{_PROJECTION}.scales"] = np.full((inputs // 32, outputs), 0.01, np.float16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": method, "bits": 4, "group_size": 32, "sym": False, "version": "gemm"}
    config = json.loads((folder / "config.json").read_text(encoding="utf-8")) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder


def _of_settings(data: bytes, random: Random) -> bytes:
    if data.startswith(b"{"):
        try:
            config = json.loads(data)
            changed = json.loads(mutations.of_json(json.dumps(config["quantization_config"]).encode(), random))
        except (ValueError, KeyError, RecursionError):
            return mutations.of_json(data, random)
        return json.dumps(config | {"quantization_config": changed}).encode()
    return mutations.of_safetensors(data, random)


def quantization_config(folder: Path) -> Target:
    model, options = _llama(folder / "float"), {"preset": "plain", "format": "compressed-tensors"}
    schemes = ("W4A16", "W8A8", "FP8", "NVFP4", "MXFP4")
    models = [quantkit.quantize(model, folder / scheme, scheme=scheme, **options) for scheme in schemes]
    models += [_packed_checkpoint(folder / method, method) for method in ("gptq", "awq")]
    seeds = existing(*(each / name for each in models for name in ("config.json", "model.safetensors")))
    return Target(seeds, lambda path: _run(path.parent), _of_settings)


def adapter(folder: Path) -> Target:
    base, saved = _llama(folder / "base"), f"base_model.model.{_PROJECTION}"
    shapes = {"lora_A.weight": (4, 64), "lora_B.weight": (64, 4), "lora_magnitude_vector": (64,)}
    (tuned := folder / "tuned").mkdir()
    tensors = {f"{saved}.{name}": np.full(shape, 0.1, np.float32) for name, shape in shapes.items()}
    save_file(tensors, tuned / "adapter_model.safetensors", {"format": "pt"})
    config = {
        "peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 8, "lora_alpha": 8, "use_dora": True, "use_rslora": False,
        "rank_pattern": {"o_proj": 4}, "alpha_pattern": {"layers.0.*": 2}, "target_modules": ["o_proj"], "bias": "none",
        "modules_to_save": None, "init_lora_weights": True, "fan_in_fan_out": False,
    }  # fmt: skip
    (tuned / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")

    def mutation(data: bytes, random: Random) -> bytes:
        return (mutations.of_json if data.startswith(b'{"') else mutations.of_safetensors)(data, random)

    return Target(
        existing(*sorted(tuned.iterdir())), lambda _: quantkit.load(base, adapter=tuned, threads=1)([[5]]), mutation
    )
