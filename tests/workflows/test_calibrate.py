import tracemalloc

import numpy as np
import pytest

import quantkit
from quantkit import InputError, QuantkitWarning, nn
from quantkit.algorithms.calibration import memory
from quantkit.architectures.build import build
from quantkit.checkpoint import open_checkpoint
from quantkit.formats.constraints import FORMAT_CONSTRAINTS
from quantkit.quant import Rotate, Smooth
from quantkit.workflows import calibration
from support import tiny
from support.calibrating import main_error, outlier_llama, quantized_tensors, token_rows, weight_bytes
from support.files import contents, edit_tensors

pytestmark = pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")
QUERY, DOWN = (f"model.layers.1.{name}_proj.weight" for name in ("self_attn.q", "mlp.down"))


def digest(folder):
    return {name: hash(data) for name, data in contents(folder).items()}


@pytest.fixture(scope="module")
def outliers(tmp_path_factory):
    return outlier_llama(tmp_path_factory.mktemp("outliers"))


@pytest.fixture
def made(tmp_path, outliers):
    """Quantizes on seeded tokens, into a new folder each time."""

    def quantize(model=outliers, **options):
        options = {"data": token_rows(tmp_path / "calibration.npz"), "threads": 1} | options
        return quantkit.quantize(model, tmp_path / f"out{len(list(tmp_path.iterdir()))}", **options)

    return quantize


@pytest.fixture
def error(tmp_path):
    return lambda model: main_error(model, data=token_rows(tmp_path / "test.npz", 4, seed=1))


def test_each_method_removes_error_that_outliers_cause(made, error):
    channels = {"granularity": "channel"}
    bare = error(made(**channels))
    assert error(made(**channels, rotate=True)) < 0.8 * bare
    assert error(made(**channels, smooth=True)) < 0.2 * bare
    assert error(made(preset="accurate")) < error(made(preset="fast")) < 0.25 * error(made())
    assert error(made(preset="accurate", bits=4)) < 0.2 * error(made(bits=4))


def test_layers_on_one_input_share_their_transforms(made):
    tensors = quantized_tensors(made(preset="fast"))
    assert len({tensors[QUERY.replace("q_proj", name)].plan for name in ("q_proj", "k_proj", "v_proj")}) == 1
    assert [type(step) for step in tensors[QUERY].plan.transforms] == [Smooth, Rotate]


@pytest.mark.parametrize("kind", sorted(set(tiny.KINDS) - {"llama", "mistral", "qwen3", "resnet-torchvision", "bert"}))
def test_every_family_calibrates(tmp_path, kind):
    limit = 32 if kind in ("clip", "siglip") else 3  # each image comes with the text of one class
    model, options = tiny.write_model(kind, tmp_path / "float"), {"threads": 1, "limit": limit}
    text = {"window": 48} if kind in ("qwen2", "gpt2") else {}

    def output_error(name, **settings):
        output = quantkit.quantize(model, tmp_path / name, **options, **text, **settings)
        return main_error(output, **options, **text)

    coarse = output_error("coarse", bits=4)
    assert output_error("accurate", preset="accurate") < 0.2 * coarse
    assert output_error("static", preset="fast", activations="static", calibration="mse") < coarse


def test_accurate_is_no_larger_than_plain(tmp_path, made):
    model = tiny.write_model("llama", tmp_path / "wide", hidden_size=512, intermediate_size=1024, num_hidden_layers=1)
    accurate, plain = (open_checkpoint(made(model, preset=preset)) for preset in ("accurate", "plain"))
    assert accurate.nbytes <= plain.nbytes
    assert {tensor.scheme.block_size for tensor in accurate.tensors.values() if tensor.scheme} == {32, 64}


def test_threads_and_the_order_of_samples_change_no_byte(tmp_path, made):
    options = {"preset": "accurate", "bits": 4, "activations": "static"}
    first = made(**options)
    assert digest(first) == digest(made(**options, threads=3))
    rows = np.load(token_rows(tmp_path / "many.npz", 300))["input_ids"]  # more than are drawn
    np.savez(tmp_path / "reversed.npz", input_ids=rows[::-1])
    assert len({str(weight_bytes(made(preset="fast", data=tmp_path / f"{n}.npz"))) for n in ("many", "reversed")}) == 1


def test_ranges_are_those_of_the_samples_alone_in_any_order(tmp_path, made):
    model, lines = tiny.write_model("bert-embeddings", tmp_path / "bert"), [" ".join("a" * n) for n in (3, 38, 5)]
    peaks = {}

    def observer(layers, x):
        peaks.update({layer.path: max(peaks.get(layer.path, 0), abs(x).max()) for layer in layers})

    tokenizer, network = quantkit.data.load_tokenizer(model), quantkit.load(model)
    with nn.observe(observer):
        for line in lines:
            network(input_ids=[tokenizer.encode(line)])
    for order in (lines, lines[::-1]):
        (tmp_path / "lines.txt").write_text("\n".join(order))
        with pytest.warns(QuantkitWarning, match="300 rows, and there are only 3"):
            output = made(model, activations="static", data=tmp_path / "lines.txt", limit=300)
        assert open_checkpoint(output).record.notes["calibration"]["units"] == 3
        scales = {name: tensor.plan.scale for name, tensor in quantized_tensors(output).items() if tensor.plan.scale}
        assert scales == pytest.approx({name: peak / 127 for name, peak in peaks.items()}, rel=1e-5)


def test_static_scales_saturate_on_larger_activations_and_the_report_counts_it(tmp_path, made):
    output, data = made(activations="static"), tmp_path / "calibration.npz"
    assert {tensor.plan.activations for tensor in quantized_tensors(output).values()} == {"static"}
    narrow = made(activations="static", calibration="percentile", percentile=99)
    clipped = [quantkit.evaluate(model, data=data).quantized["clipped_share"] for model in (output, narrow)]
    assert clipped[0] < 1e-4 and clipped[1] == pytest.approx(0.01, rel=0.3)


def test_memory_is_flat_in_the_data(tmp_path, made):
    def peak(rows):
        data = token_rows(tmp_path / f"{rows}.npz", rows, 256)
        tracemalloc.start()
        made(preset="accurate", data=data, limit=rows, own_text=0)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(4)
    assert peak(80) < 1.2 * peak(8)


def test_little_memory_takes_more_passes_and_gives_the_same_bytes(made, monkeypatch):
    monkeypatch.setattr(memory, "resident_memory", lambda: 0)
    monkeypatch.setattr(memory, "_running_bytes", lambda *stage: -memory._SPARE_BYTES)
    options, largest = {"preset": "accurate", "target": "gguf", "own_text": 0}, 4 * 4 * 128**2
    assert digest(made(**options, max_memory=largest)) == digest(made(**options))
    with pytest.raises(InputError, match=r"one block of layers needs about .* Raise --max-memory"):
        made(**options, max_memory=largest - 1)


@pytest.mark.parametrize("preset", ["fast", "best"])
def test_a_run_that_was_accepted_is_not_refused_midway(made, monkeypatch, preset):
    options = {"preset": preset, "own_text": 0}
    expected, original = digest(made(**options)), calibration.quantize_weights

    def at_the_limit(*given):
        with monkeypatch.context() as meanwhile:
            meanwhile.setattr(memory, "resident_memory", lambda: 10**9)
            return original(*given)

    monkeypatch.setattr(memory, "resident_memory", lambda: 0)
    monkeypatch.setattr(calibration, "quantize_weights", at_the_limit)
    assert digest(made(**options, max_memory="1GB")) == expected


def test_a_long_window_counts_against_the_memory(tmp_path, made, monkeypatch):
    monkeypatch.setattr(memory, "resident_memory", lambda: -memory._SPARE_BYTES)
    model = tiny.write_model("llama", tmp_path / "float", max_position_embeddings=8192)
    made(model, preset="fast", max_memory="10MB")
    with pytest.raises(InputError, match="Raise --max-memory"):
        made(model, preset="fast", max_memory="10MB", data=token_rows(tmp_path / "long.npz", 1, 8192), window=8192)


@pytest.mark.parametrize("kind", ["qwen2", "llama", "gpt2"])
@pytest.mark.parametrize(("preset", "bits"), [("plain", 4), ("fast", 8), ("accurate", 8), ("accurate", 4)])
def test_a_target_gets_only_what_it_holds(tmp_path, made, kind, preset, bits):
    model = tiny.write_model(kind, tmp_path / "float")
    for target in ["gguf", *["compressed-tensors"] * (kind != "gpt2")]:
        loaded = build(open_checkpoint(output := made(model, preset=preset, bits=bits, target=target)))
        choices = {name: (tensor.scheme, tensor.plan) for name, tensor in quantized_tensors(output).items()}
        assert choices and not list(FORMAT_CONSTRAINTS[target].obstacles(loaded, choices))


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_folding_keeps_the_function(tmp_path, made, error, kind):
    model = outlier_llama(tmp_path / "float", kind) if kind == "qwen2" else tiny.write_model(kind, tmp_path / "float")
    output = made(model, smooth=True, fold=True, block_size=2, scale_dtype="f32", activations="float")
    folds = open_checkpoint(output).record.notes["folded"]
    assert len(folds) == {"qwen2": 7, "gpt2": 4}[kind]  # not through attention or GELU, nor into a tied head
    assert not any(tensor.plan.transforms for tensor in quantized_tensors(output).values())
    assert error(output) < 0.3 * error(made(model, activations="float"))


def test_folded_smoothquant_lowers_the_error(made, error):
    assert error(made(preset="accurate", target="gguf")) < 0.2 * error(made(target="gguf"))


def test_an_excluded_layer_is_not_changed_by_a_fold(outliers, made, error):
    output = made(preset="accurate", target="gguf", exclude=["layers.1.mlp.up_proj", QUERY])
    changed = {name for fold in open_checkpoint(output).record.notes["folded"] for name in fold["layers"]}
    assert changed and not any("layers.1" in name for name in changed)
    assert error(output) < error(made(target="gguf"))


@pytest.mark.parametrize("name", [DOWN, "model.embed_tokens.weight", "model.layers.0.input_layernorm.weight"])
def test_a_nan_is_refused_and_nothing_is_left(tmp_path, made, name):
    model = tiny.write_model("llama", tmp_path / "float")
    edit_tensors(model, lambda tensors: tensors[name].put(5, np.nan))
    with pytest.raises(InputError, match="NaN or infinite inputs" if "norm" in name else f"{name}' has 1 NaN"):
        made(model, preset="accurate")
    assert {path.name for path in tmp_path.iterdir()} == {"float", "calibration.npz"}
