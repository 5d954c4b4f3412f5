"""GPTQ, AWQ and FP8 checkpoints, packed here value by value as their tools' kernels read them."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import quantkit
from support.tiny import write_model

IDS = np.arange(5, 25)[None]


def words(values, bits):
    """Each row as one stream of bits, the first value lowest, cut into int32."""
    streams = [sum(int(value) << bits * at for at, value in enumerate(row)) for row in values]
    size = values.shape[1] * bits // 8
    return np.array([np.frombuffer(stream.to_bytes(size, "little"), "<i4") for stream in streams])


def awq_words(values):
    return words(values.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(values.shape), 4)


def write_pair(tmp_path, settings, pack):
    """A quantized checkpoint, and a float one with the values that it stands for."""
    folder, same = (write_model("llama", tmp_path / name) for name in ("theirs", "same"))
    tensors = load_file(folder / "model.safetensors")
    floats = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, floats[name] = pack(tensors.pop(name))
        tensors |= {name.replace("weight", part): np.ascontiguousarray(values) for part, values in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    save_file({name: np.ascontiguousarray(values) for name, values in floats.items()}, same / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, same


def integers(bits, awq=False, less=0, act_order=False):
    def pack(weight):
        rng, (outputs, inputs) = np.random.default_rng(weight.shape), weight.shape
        groups = (rng.permutation(inputs) if act_order else np.arange(inputs)) // 32
        codes, zeros = rng.integers(0, 2**bits, (inputs, outputs)), rng.integers(1, 2**bits, (inputs // 32, outputs))
        scales = (rng.uniform(0.1, 0.2, zeros.shape) / 2**bits).astype(np.float16)
        values = ((codes - zeros[groups]) * scales[groups].astype(np.float32)).T.astype(np.float32)
        if awq:
            return {"qweight": awq_words(codes), "qzeros": awq_words(zeros), "scales": scales}, values
        parts = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros - less, bits), "scales": scales}
        return parts | {"g_idx": groups.astype(np.int32), "bias": np.zeros(outputs, np.float16)}, values

    return pack


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("settings", "pack"),
    [
        *(({"quant_method": "gptq", "bits": bits}, integers(bits, less=1)) for bits in (2, 3, 4, 8)),
        ({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, integers(4, act_order=True)),
        ({"quant_method": "awq", "version": "GEMM"}, integers(4, awq=True)),
    ],
    ids=["2", "3", "4", "8", "v2-act-order", "awq"],
)
def test_a_checkpoint_runs_as_its_values_do(tmp_path, settings, pack):
    theirs, same = write_pair(tmp_path, settings | {"group_size": 32}, pack)
    np.testing.assert_allclose(quantkit.load(theirs)(IDS), quantkit.load(same)(IDS), atol=1e-4)
    assert quantkit.evaluate(theirs, against=same, limit=1).metrics["kl"].value < 1e-6


def test_fp8_tiles_under_their_other_names(tmp_path):
    def pack(weight):
        scales = np.random.default_rng(0).uniform(1e-3, 2e-3, np.array(weight.shape) // 32).astype(np.float32)
        spread = np.kron(scales, np.ones((32, 32), np.float32))
        codes = (weight / spread).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.astype(np.float32) * spread

    theirs, same = write_pair(tmp_path, {"quant_method": "fp8", "weight_block_size": [32, 32]}, pack)
    report = quantkit.evaluate(theirs, against=same, limit=1)
    assert 1e-6 < report.metrics["kl"].value < 0.02  # of the inputs' rounding alone
    assert "fp8 group 32 inputs" in report.quantized["arithmetic"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq"}, "do not fit"),
    ],
)
def test_another_layout_is_refused(cli, tmp_path, settings, words):
    theirs, same = write_pair(tmp_path, settings, integers(4))
    assert cli("eval", theirs, "--against", same).refused(words)
