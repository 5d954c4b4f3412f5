"""Opening a safetensors model that another tool quantized, by the `quant_method` of its config."""

from __future__ import annotations

from dataclasses import replace

from quantkit.architectures import Config
from quantkit.architectures.build import LoadedModel, build, config_of
from quantkit.architectures.registry import Factory
from quantkit.base.documents import read_json_object
from quantkit.base.errors import InputError, brief
from quantkit.checkpoint import Checkpoint
from quantkit.checkpoint.container import read_header
from quantkit.formats.compressed.reader import compressed_tensors, fp8_tensors
from quantkit.formats.folder import SOURCE_KEY
from quantkit.formats.foreign import ForeignModel, describe_arithmetic
from quantkit.formats.gptq_awq import gptq_awq_tensors

_READERS = {
    "compressed-tensors": compressed_tensors,
    "fp8": fp8_tensors,
    **dict.fromkeys(("gptq", "awq", "auto-round"), gptq_awq_tensors),
}
_SUPPORTED = "quantkit reads compressed-tensors, GPTQ, AWQ, FP8, GGUF and ONNX."


def load_quantized(checkpoint: Checkpoint, architecture: str | Factory | None) -> tuple[LoadedModel, ForeignModel]:
    where, settings = checkpoint.location.weights, _settings(checkpoint)
    if (read := _READERS.get(str(method := settings.get("quant_method")))) is None:
        raise InputError(f"{settings.where}: quantized with {brief(method)}. {_SUPPORTED}")
    found = read(checkpoint, settings)
    if not found.kinds:
        raise InputError(f"{where}: its config says that it is quantized with {method}, but no tensor is stored so.")
    loaded = build(replace(checkpoint, tensors=found.tensors), architecture)
    source_hash = read_header(checkpoint.files[-1]).metadata.get(SOURCE_KEY)
    arithmetic = describe_arithmetic(found.kinds)
    return loaded, ForeignModel(
        checkpoint.location.name, checkpoint.nbytes, arithmetic, loaded.network, None, source_hash
    )


def _settings(checkpoint: Checkpoint) -> Config:
    if (config := config_of(checkpoint)).get("quantization_config"):
        return config.section("quantization_config")
    if (file := checkpoint.location.weights.with_name("quantize_config.json")).is_file():  # AutoGPTQ's own
        return Config({"quant_method": "gptq"} | read_json_object(file), where=str(file))
    raise InputError(
        f"{checkpoint.location.weights}: quantized by another tool ({checkpoint.foreign_quantization()}), "
        f"with no quantization_config to say how. {_SUPPORTED}"
    )
