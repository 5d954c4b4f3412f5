"""Calling a model: padding, batches, bad inputs, and what the engine asks of every family."""

import pickle

import numpy as np
import pytest

import quantkit
from quantkit import InputError, Model, Scheme, nn
from quantkit.architectures.tracing import graph_of, interpreter
from quantkit.backends import get_backend
from quantkit.graph.primitives import PRIMITIVES
from support import tiny
from support.tiny_variants import variant_inputs

pytestmark = pytest.mark.filterwarnings("ignore:With no config.json", "ignore:No --data")

TEXT = ("mistral", "gpt2", "gpt2-classifier", "bert-all-poolings", "roberta-masked-lm", "mpnet-classifier")


def quantized(model, scheme=None, activations="dynamic"):
    return Model(nn.quantize(model.network, scheme, activations), model.backend)


@pytest.mark.parametrize("name", TEXT)
def test_a_sentence_gives_the_same_alone_padded_and_beside_a_long_one(variant, name):
    model = quantized(quantkit.load(variant(name), threads=1), activations="float")
    long = np.random.default_rng(0).integers(3, 300, 70)
    short, padding = long[:6][::-1], np.full(64, 10**6)  # ids under the mask are never read
    alone = model(input_ids=[short])[0]
    for ids in (np.concatenate([short, padding]), np.concatenate([padding, short])):
        for batch in (np.array([ids]), np.array([long, ids])):
            output = model(input_ids=batch, attention_mask=batch < 10**6)[-1]
            np.testing.assert_allclose(output[ids < 10**6] if alone.ndim == 2 else output, alone, atol=1e-4)
            assert alone.ndim == 1 or not output[ids == 10**6].any()


def test_padded_clips_run_unpadded(variant):
    model, clips = quantkit.load(variant("wav2vec2")), variant_inputs("wav2vec2")["input_values"]
    output = model(input_values=clips, attention_mask=np.arange(clips.shape[1]) < np.array([[3000], [7001]]))
    alone = model(clips[:1, :3000])[0]
    assert np.array_equal(output[0, : len(alone)], alone)
    assert not output[0, len(alone) :].any()
    assert np.array_equal(output[1], model(clips[1:])[0])


def test_no_layer_sees_padding_or_rows_that_the_head_does_not_read(variant):
    inputs, rows = variant_inputs("bert-classifier"), []
    with nn.observe(lambda layers, x: rows.append(x.shape[0])):
        quantkit.load(variant("bert-classifier"))(**inputs)
    assert rows == [inputs["attention_mask"].sum()] * 5 + [3] * 5


class Opaque:
    """A tensor that shows its shape, and nothing else."""

    def __init__(self, array):
        self.shape, self.reveal = array.shape, lambda: array


class Hiding:
    """The reference backend, handing out opaque tensors."""

    def __getattr__(self, name):
        def shown(value):
            if isinstance(value, list | tuple):
                return [shown(item) for item in value]
            if hasattr(value, "offsets"):
                return type(value)(shown(value.offsets), shown(value.positions), value.count, value.longest)
            assert not isinstance(value, np.ndarray) or name == "upload"
            return value.reveal() if isinstance(value, Opaque) else value

        def hidden(value):
            return Opaque(value) if isinstance(value, np.ndarray) else value

        def operation(*arguments):
            result = getattr(get_backend("reference", 1), name)(*map(shown, arguments))
            return tuple(map(hidden, result)) if type(result) is tuple else hidden(result)

        return operation


@pytest.mark.parametrize("name", [*tiny.KINDS, "bert-long-pipeline"])
def test_a_network_pickles_runs_by_blocks_and_touches_tensors_through_the_backend_alone(variant, name):
    network, inputs = quantkit.load(variant(name)).network, variant_inputs(name)
    ops = get_backend("reference", 1)
    expected = network.forward(ops, network.prepare(ops, inputs))
    # Primitives and the routing of experts work on the backend's arrays.
    reads_arrays = any(
        node.op in (*PRIMITIVES, "python", "experts") for node in graph_of(network, network.prepare(ops, inputs)).nodes
    )
    network, ops = pickle.loads(pickle.dumps(network)), ops if reads_arrays else Hiding()
    run, state = interpreter(network, ops, network.prepare(ops, inputs), by_stage=True), ()
    for stage in range(len(network.blocks) + 2):
        network.release()
        state = run.run_stage(stage, state)
    assert np.array_equal(state[0] if reads_arrays else state[0].reveal(), expected)


@pytest.mark.parametrize("options", [{}, {"granularity": "tensor", "affine": True}])
@pytest.mark.parametrize("name", ["gpt2", "roberta-masked-lm", "mpnet-embeddings", "vit", "resnet", "wav2vec2"])
def test_quantized_weights_run_as_their_float_export_does(variant, tmp_path, cli, name, options):
    """What is folded into scales at load must come to the same as folding it into the restored weights."""
    inputs = variant_inputs(name)
    small = quantkit.quantize(folder := variant(name), tmp_path / "small", activations="float", **options)
    assert cli("export", small, "--format", "float", "-o", "restored").status == 0
    actual, original = quantkit.load(small)(**inputs), quantkit.load(folder)(**inputs)
    np.testing.assert_allclose(actual, quantkit.load(tmp_path / "restored")(**inputs), atol=2e-4)
    assert 1e-3 < np.linalg.norm(actual - original) / np.linalg.norm(original) < 0.08


def test_a_weight_norm_is_taken_before_smoothquant_and_hadamard_rotation(tmp_path):
    folder, inputs = (
        tiny.write_model("wav2vec2", tmp_path / "m", num_conv_pos_embedding_groups=1),
        variant_inputs("wav2vec2"),
    )
    small = quantkit.quantize(folder, tmp_path / "small", smooth=True, rotate=True, activations="float", limit=1)
    layers = [quantkit.load(model).network.positions for model in (folder, small)]
    assert len(layers[1].plan.transforms) == 2
    expected, actual = (layer(inputs["input_values"][:, :640].reshape(2, 64, 10)) for layer in layers)
    assert np.linalg.norm(actual - expected) < 0.008 * np.linalg.norm(expected)


@pytest.mark.parametrize("preset", ["plain", "fast"])
def test_quiet_speech_survives_beside_a_loud_click(variant, tmp_path, preset):
    clip = 1e-3 * variant_inputs("wav2vec2")["input_values"][:1]
    clip[0, -1] = 1  # past the last window, so that only a scale can see it
    small = quantkit.quantize(folder := variant("wav2vec2"), tmp_path / "small", preset=preset, limit=1)
    expected = quantkit.load(folder)(clip)
    assert np.linalg.norm(quantkit.load(small)(clip) - expected) < 0.08 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["llama", "distilbert-classifier", "vit", "resnet-timm", "wav2vec2"])
def test_int8_activations_of_one_sample_owe_nothing_to_the_others(variant, name):
    inputs = variant_inputs(name)
    for scheme in (Scheme("block"), Scheme("channel")):
        model = quantized(quantkit.load(variant(name), "reference", 1), scheme)
        other = {
            key: np.concatenate([value[:1], value[:0:-1] * (1 if value.dtype == int else 50)])
            for key, value in inputs.items()
        }
        assert np.array_equal(model(**inputs)[0], model(**other)[0])


@pytest.mark.parametrize("name", ["resnet", "resnet-timm"])
def test_an_observer_may_keep_what_it_sees(variant, name):
    model, seen = quantkit.load(variant(name)), []
    with nn.observe(lambda layers, x: seen.append((x, x.copy()))):
        observed = model(**variant_inputs(name))
    assert seen and all(np.array_equal(kept, copy) for kept, copy in seen)
    assert np.array_equal(model(**variant_inputs(name)), observed)


@pytest.mark.parametrize(
    ("name", "inputs", "words"),
    [
        ("llama", {"input_ids": [[1, 320]]}, "Token id 320"),
        ("llama", {"input_ids": [[-1]]}, "Token id -1"),
        ("llama", {"input_ids": [[2**32 + 1]]}, "Token id"),
        ("llama", {"input_ids": [1, 2]}, r"\[batch, tokens\]"),
        ("llama", {"input_ids": [[1.0]]}, "integers"),
        ("llama", {"input_ids": [[1], [1, 2]]}, "Pad them"),
        ("llama", {"input_ids": [[1]], "attention_mask": [[0]]}, "at least one 1"),
        ("llama", {"input_ids": [[1]], "token_type_ids": [[1]]}, "token_type_ids"),
        ("llama", {"pixel_values": [[1]]}, "pixel_values"),
        ("llama", {}, "needs input_ids"),
        ("roberta-tagger", {"input_ids": [[5] * 129]}, "128 positions"),
        ("bert", {"input_ids": [[5]], "token_type_ids": [[2]]}, "Token type 2"),
        ("vit", {"pixel_values": np.zeros((1, 3, 40, 32))}, "32 x 32, not 40 x 32"),
        ("resnet", {"pixel_values": np.zeros((1, 32, 32, 3))}, r"\[batch, 3, height, width\]"),
        ("resnet", {"pixel_values": np.zeros((0, 3, 32, 32))}, "not empty"),
        ("wav2vec2", {"input_values": np.zeros(900)}, r"\[batch, samples\]"),
        ("wav2vec2", {"input_values": np.zeros((1, 324))}, "needs 325"),
    ],
)
def test_bad_inputs_are_refused(variant, name, inputs, words):
    with pytest.raises(InputError, match=words):
        quantkit.load(variant(name))(**inputs)


def test_the_longest_text_and_the_shortest_clip_run(variant):
    assert quantkit.load(variant("roberta-tagger"))([[5] * 128], token_type_ids=[[0] * 128]).shape == (1, 128, 5)
    assert quantkit.load(variant("wav2vec2"))(np.ones((1, 325))).shape == (1, 1, 32)
