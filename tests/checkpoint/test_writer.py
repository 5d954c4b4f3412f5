import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from quantkit import InputError, QTensor, Scheme
from quantkit.checkpoint import format as file_format
from quantkit.checkpoint import open_checkpoint, streaming, writer
from quantkit.checkpoint.format import QuantizationRecord
from quantkit.checkpoint.origin import find_float
from quantkit.checkpoint.writer import OutputTensor, write_model
from quantkit.execution import Threads
from quantkit.quant import InputPlan, Rotate, Smooth
from quantkit.quant.matrices import effective_weight, effective_weight_chunks
from quantkit.quant.sources import InMemoryWeight
from support.files import write_raw, write_tensors
from support.operands import quantize_weight

RANDOM = np.random.default_rng(0)
SCHEMES = [
    Scheme(granularity, 5, bits, affine, scale_dtype)
    for granularity in ("tensor", "channel", "block")
    for bits, affine, scale_dtype in ((8, False, "f16"), (8, True, "f32"), (4, False, "f32"), (4, True, "f16"))
]


def write(folder, tensors, scheme=None, axis=1, plan=None, name="q", **options):
    source = open_checkpoint(write_tensors(folder / "float.safetensors", tensors))
    entries = {
        key: OutputTensor(tensor, scheme or Scheme(scale_dtype="f16"), axis, plan or InputPlan())
        if key.endswith("weight")
        else OutputTensor(tensor)
        for key, tensor in source.stored.items()
    }
    write_model(folder / f"{name}.safetensors", entries, QuantizationRecord(), source.stored, **options)
    return folder / f"{name}.safetensors"


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(("shape", "axis"), [((7, 33), 1), ((33, 7), 0), ((2, 147), 1), ((3, 11, 3, 3), 1)])
def test_chunks_give_the_quantized_values_of_the_whole_tensor(tmp_path, monkeypatch, scheme, shape, axis):
    monkeypatch.setattr(streaming, "CHUNK_ELEMENTS", 40)
    values = normal(*shape).astype(ml_dtypes.bfloat16)
    read = open_checkpoint(write(tmp_path, {"weight": values}, scheme, axis)).tensors["weight"].load()
    assert read.to_bytes() == QTensor.quantize(values, scheme, input_axis=axis).to_bytes()
    np.testing.assert_array_equal(
        np.concatenate(list(effective_weight_chunks(read, InputPlan(), axis, 40))), read.dequantize()
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_an_input_plan_is_applied_and_stored(tmp_path, monkeypatch, axis):
    monkeypatch.setattr(streaming, "CHUNK_ELEMENTS", 40)
    values, scheme = normal(64, 64), Scheme("channel")
    plan = InputPlan("static", (Smooth(np.exp(normal(64) / 4)), Rotate(32)), True, 0.1, -3)
    read = open_checkpoint(write(tmp_path, {"weight": values}, scheme, axis, plan)).tensors["weight"]
    assert read.plan == plan
    assert read.load().to_bytes() == quantize_weight(values, scheme, plan, axis).to_bytes()
    np.testing.assert_allclose(effective_weight(read.load(), plan, axis), values, atol=0.06)


def test_a_held_tensor_keeps_its_own_blocks(tmp_path):
    held = QTensor.quantize(normal(8, 64), Scheme(affine=True)).transpose()
    write_model(tmp_path / "q.safetensors", {"weight": OutputTensor(InMemoryWeight(held))}, QuantizationRecord())
    assert open_checkpoint(tmp_path / "q.safetensors").tensors["weight"].load().to_bytes() == held.to_bytes()


@pytest.mark.parametrize(("power", "scale_dtype"), [(0, "f16"), (-20, "f32"), (30, "f32")])
def test_scales_stay_f32_where_f16_cannot_hold_them(tmp_path, power, scale_dtype):
    values = (normal(64, 64) * 0.01 * 2.0**power).astype(ml_dtypes.bfloat16)
    checkpoint = open_checkpoint(write(tmp_path, {"a.weight": values, "b.weight": normal(4, 32)}))
    checkpoint.verify()
    assert [checkpoint.tensors[f"{n}.weight"].scheme.scale_dtype for n in "ab"] == [scale_dtype, "f16"]
    exact = values.astype(np.float64)
    noise = checkpoint.tensors["a.weight"].load().dequantize() - exact
    assert 10 * np.log10(np.sum(exact**2) / np.sum(noise**2)) > 40


def test_values_that_are_not_finite_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_ELEMENTS", 64)
    values = normal(8, 64)
    values[0, 0], values[3, 3], values[7, 63] = np.nan, np.inf, -np.inf
    with pytest.raises(InputError, match=r"'a\.weight' has 3 NaN or infinite values"):
        write(tmp_path, {"a.weight": values})


def test_other_loaders_see_no_weight_and_kept_tensors_are_the_same_bytes(tmp_path):
    kept = {"bias": np.float16([1, np.nan]), "step": np.array(3), "none": np.zeros((0, 2), np.float32)}
    loaded = load_file(write(tmp_path, {"weight": normal(2, 32), **kept}))
    assert set(loaded) == {"weight.codes", "weight.scales", *kept}
    assert all(loaded[name].tobytes() == kept[name].tobytes() for name in kept)


def test_a_name_that_would_collide_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"weight\.scales"):
        write(tmp_path, {"weight": normal(2, 32), "weight.scales": normal(2)})


def test_bytes_do_not_depend_on_threads_and_record_the_source(tmp_path):
    tensors = {f"{index}.weight": normal(index + 1, 64) for index in range(12)}
    one, many = write(tmp_path, tensors, name="one"), write(tmp_path, tensors, name="many", executor=Threads(4))
    assert one.read_bytes() == many.read_bytes()
    assert open_checkpoint(one).record.source.hash == open_checkpoint(tmp_path / "float.safetensors").content_hash()


def test_shards_load_as_one_model_and_never_singly(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 600)
    tensors = {f"{index}.weight": normal(4, 64) for index in range(5)}
    write(tmp_path, tensors, sharded=True)
    checkpoint = open_checkpoint(tmp_path / "q.safetensors.index.json")
    checkpoint.verify()
    assert (checkpoint.record.shards, set(checkpoint.tensors)) == (3, set(tensors))
    (tmp_path / "q.safetensors.index.json").unlink()
    with pytest.raises(InputError, match="not those of one whole model"):
        open_checkpoint(tmp_path / "q-00001-of-00003.safetensors")


def test_a_flip_of_any_byte_is_caught(tmp_path):
    path = write(tmp_path, {"weight": normal(2, 32), "bias": normal(2)}, plan=InputPlan("dynamic", (Rotate(32),)))
    good = path.read_bytes()
    for place in range(len(good)):
        path.write_bytes(good[:place] + bytes([good[place] ^ 1 << place % 8]) + good[place + 1 :])
        with pytest.raises(InputError):
            open_checkpoint(path).verify()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.update(format_version=3), "format version 3 needs a newer"),
        (lambda m: m.update(sparsity={}), "'sparsity', which needs a newer"),
        (lambda m: m["tensors"]["weight"].update(order="tiled"), "'order', which needs a newer"),
        (lambda m: m["tensors"]["weight"]["transforms"].append({"kind": "permute"}), "'permute', which needs a newer"),
        (lambda m: m["tensors"]["weight"]["scheme"].update(bits=1), "bits must be"),
        (lambda m: m["tensors"]["weight"].update(shape=[4, 32]), "lacks its codes"),
    ],
)
def test_a_feature_that_this_reader_does_not_know_is_refused(tmp_path, change, words):
    path = write(tmp_path, {"weight": normal(2, 32)})
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    manifest = json.loads(header["__metadata__"]["quantkit"])
    change(manifest)
    header["__metadata__"] = {"quantkit": json.dumps(manifest), "quantkit_checksum": file_format.BLANK_CHECKSUM}
    write_raw(path, file_format.with_header_checksum(json.dumps(header, separators=(",", ":")).encode()), raw[end:])
    with pytest.raises(InputError, match=words):
        open_checkpoint(path)


@pytest.mark.parametrize("name", ["x" * 300, "x/" * 3000, "a\0b", "\ud800", "loop"], ids=range(5))
def test_a_recorded_path_that_no_file_can_have_is_only_not_found(tmp_path, name):
    (tmp_path / "loop").symlink_to("loop")
    record = QuantizationRecord(file_format.FloatOrigin(path=name, config=name), files={"config.json": "0", name: "0"})
    write_model(tmp_path / "q.safetensors", {"weight": OutputTensor(InMemoryWeight(normal(2, 32)), Scheme())}, record)
    checkpoint = open_checkpoint(tmp_path / "q.safetensors")
    assert checkpoint.config is None
    with pytest.raises(InputError, match="--against"):
        find_float(checkpoint)
