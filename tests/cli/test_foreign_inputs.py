"""Models that another tool has quantized, where a float model belongs."""

import json

import ml_dtypes
import numpy as np
import pytest

from support.files import edit_tensors
from support.reports import quantized_pair
from support.tiny import write_model

LAYER = "model.layers.0.mlp.up_proj"


def gptq(folder):
    def pack(tensors):
        outputs, inputs = tensors.pop(f"{LAYER}.weight").shape
        tensors[f"{LAYER}.qweight"] = np.zeros((inputs // 8, outputs), np.int32)

    edit_tensors(folder, pack)


def cast_to(dtype):
    name = f"{LAYER}.weight"
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].astype(dtype)}))


def declared(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))


@pytest.mark.parametrize(
    ("change", "sign"),
    [(gptq, "qweight"), (cast_to(ml_dtypes.float8_e4m3fn), "F8_E4M3"), (cast_to(np.int8), "I8"), (declared, "awq")],
)
def test_it_is_refused_as_an_input_and_as_the_float_side(cli, tmp_path, change, sign):
    quantized_pair(tmp_path)
    change(write_model("llama", tmp_path / "theirs"))
    before = set(tmp_path.iterdir())
    for command in (("quantize",), ("search", "--max-size", "1MB"), ("eval", "small", "--against")):
        assert cli(*command, "theirs").refused("already quantized", sign)
    assert cli("run", "theirs", "--prompt", "a").refused("another tool" if sign != "awq" else "no tensor", sign)
    assert cli("eval", "theirs", "--against", "float").refused("theirs")
    assert set(tmp_path.iterdir()) == before
