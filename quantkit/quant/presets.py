"""The presets, each defined in the form of a recipe file. docs/schemes.md says when to use which."""

from __future__ import annotations

from typing import Any

PRESETS = ("plain", "fast", "accurate", "best")
TARGETS = ("gguf", "compressed-tensors", "onnx")

Document = dict[str, Any]

_PER_CHANNEL = {"granularity": "channel", "scale_dtype": "f32"}
_PER_BLOCK = {"granularity": "block", "scale_dtype": "f16"}
# SmoothQuant and Hadamard rotation would slow a convolution down a lot. GPTQ has no run-time cost.
_FAST_CONVOLUTIONS = {"rotate": False, "smooth": False, "affine_activations": True, "gptq": True}
_ACCURATE = {"gptq": True, "sequential": True, "own_text": 0.5}
_CALIBRATION: dict[str, Document] = {
    "accurate": _ACCURATE,
    "best": _ACCURATE | {"two_sided": True, "token_weights": True, "float_pixels": True},
}
_EMBEDDING_ROLES = ["embedding", "head"]


def preset_document(preset: str, bits: int, target: str | None, static: bool = False) -> Document:
    """A preset's recipe for weights of `bits`, adapted to the export `target` and to `static` activations."""
    if target == "onnx":
        return _for_onnx(preset, bits)
    document = {"plain": _plain, "fast": _fast, "accurate": _accurate, "best": _accurate}[preset](bits)
    document |= _CALIBRATION.get(preset, {})
    if target is not None:
        return _for_llm_runtime(document, preset, bits, target)
    return document | {"int8_residuals": True} if static and preset == "fast" and bits == 8 else document


def default_calibration(bits: int) -> str:
    """The range estimator of the `accurate` preset. An MSE scale search gains next to nothing at 8 bits."""
    return "mse" if bits < 8 else "minmax"


def _plain(bits: int) -> Document:
    return {"rules": []}


def _fast(bits: int) -> Document:
    algorithms = {"rotate": True, "smooth": True}
    if bits < 8:  # 16 levels are too few for one scale per channel
        return {**algorithms, "block_size": 64, "calibration": "mse", "rules": [{"role": "head", **_PER_CHANNEL}]}
    rules = [
        {"role": "conv", **_FAST_CONVOLUTIONS},
        {"role": ["embedding", "other"], **_PER_BLOCK},  # no matmul reads these, so blocks cost no time
    ]
    return {**_PER_CHANNEL, **algorithms, "rules": rules}


def _accurate(bits: int) -> Document:
    algorithms = {"rotate": True, "smooth": True, "calibration": default_calibration(bits)}
    return {**algorithms, "fit_plain": True, "rules": [{"role": "conv", "affine_activations": True}]}


def _for_onnx(preset: str, bits: int) -> Document:
    """The ONNX graph applies the input transforms. Int8 is per channel, as ONNX Runtime is slow on int8 blocks."""
    document: Document = _fast(bits) | {"headroom": True, "smooth": preset != "plain"} | _CALIBRATION.get(preset, {})
    if bits < 8:
        document["rules"].append({"role": "conv", **_PER_CHANNEL, "bits": 8, **_FAST_CONVOLUTIONS})
    if preset == "plain":
        document["rules"].append({"role": "conv", "gptq": False})
    return document


def _for_llm_runtime(document: Document, preset: str, bits: int, target: str) -> Document:
    """llama.cpp and vLLM cannot scale an input, so SmoothQuant is folded. Only some versions run a rotation."""
    algorithms: Document = {key: document[key] for key in ("smooth", "calibration") if key in document}
    algorithms |= _CALIBRATION.get(preset, {})
    algorithms["fold"] = "smooth" in algorithms
    if target == "gguf":
        return {**algorithms, "rotation_size": 32, "rules": []}  # a file has one size, which every type must take
    scheme = _PER_CHANNEL if preset == "fast" and bits == 8 else {"activations": "float"}
    return {**algorithms, **scheme, "rules": [{"role": [*_EMBEDDING_ROLES, "conv", "other"], "float": True}]}


def int8_embeddings_rule() -> Document:
    """The rule that keeps embeddings and the LM head in int8, as they lose far more at 4 bits than other layers."""
    return {"role": _EMBEDDING_ROLES, "bits": 8}
