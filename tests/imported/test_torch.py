"""Tracing torch modules, and the models of transformers and timm, beside those libraries themselves."""

import importlib
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit import InputError, QuantkitWarning
from quantkit.checkpoint import open_checkpoint
from support import onnx_graphs as graphs
from support.tiny import write_model

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")]
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from quantkit.cli import main; main()"


@pytest.fixture
def torch():
    return importlib.import_module("torch")


def float_model(quantized):
    """The float side as `eval` runs it, from the graph that the quantized model stores."""
    from quantkit.backends import get_backend
    from quantkit.workflows.model_pair import open_pair

    pair = open_pair(quantized)
    return quantkit.Model(pair.original.network, get_backend(), pair.folder)


def int8_share(quantized):
    layers = (each for each in quantkit.load(quantized).network.modules() if isinstance(each, quantkit.nn.Weighted))
    sizes = {each.path: math.prod(each.source.shape) for each in layers if each.source.scheme}
    return sum(sizes.values()) / open_checkpoint(quantized).weight_count


def difference(ours, theirs):
    return np.abs(ours - theirs.detach().numpy()).max() / theirs.abs().max().item()


@pytest.mark.parametrize("name", ["mlp", "unet", "encoder", "lstm"])
def test_a_users_module_needs_the_two_commands_and_then_no_torch(name, cli, tmp_path, torch):
    from safetensors.torch import load_file

    from support import torch_models

    file, module = torch_models.save(name, tmp_path)
    np.savez("x.npz", **torch_models.samples(name, 32))
    architecture = f"support.torch_models:{type(module).__name__}"
    assert cli("quantize", file, "--architecture", architecture, "--data", "x.npz").status == 0
    evaluated = subprocess.run(
        [sys.executable, "-P", "-c", WITHOUT_TORCH, "eval", "--json"], capture_output=True, check=True
    )
    assert 0 < json.loads(evaluated.stdout)["metrics"]["relative_error"]["value"] < 0.02
    small = f"{name}-int8"
    assert int8_share(small) > 0.9
    # Other sizes than those traced: fewer samples, and shorter sequences or smaller images.
    inputs = {
        key: x[..., :16, :24] if name == "unet" else x[:, :11] if name != "mlp" else x
        for key, x in torch_models.samples(name, 5, 1).items()
    }
    theirs, ours = module(**{key: torch.tensor(x) for key, x in inputs.items()}), float_model(small)(**inputs)
    assert all(
        difference(*pair) < 1e-4
        for pair in ([(ours[key], theirs[key]) for key in theirs] if name == "lstm" else [(ours, theirs)])
    )
    exported = quantkit.export_model(small, format="onnx", output="small.onnx")
    assert exported.stat().st_size < 0.35 * file.stat().st_size
    assert (
        graphs.largest_difference(graphs.in_runtime(exported, inputs), graphs.in_quantkit(quantkit.load(small), inputs))
        < 0.01
    )
    module.load_state_dict(load_file(quantkit.export_model(small, format="float", output="back.safetensors")))


def test_quantize_takes_a_module_and_leaves_it_as_it_was(tmp_path, torch):
    from support import torch_models

    module, x = torch_models.seeded("mlp").train(), torch.randn(64, 64)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    small = quantkit.quantize(torch.nn.DataParallel(module), tmp_path / "small", preset="fast", data=x)
    assert module.training
    assert all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())
    assert difference(quantkit.load(tmp_path / "small-float.safetensors")(x), module.eval()(x)) < 1e-4
    assert quantkit.evaluate(small, data=x).metrics["relative_error"].value < 0.02
    with pytest.raises(InputError, match="already exists"):
        quantkit.quantize(module, small, data=x)


def linear_with(torch, forward):
    torch.manual_seed(0)
    return type("Net", (torch.nn.Linear,), {"forward": lambda self, x: forward(torch.nn.Linear.forward(self, x))})(
        32, 32
    )


def test_a_graph_that_differs_from_its_module_is_refused(tmp_path, torch):
    module = linear_with(torch, lambda y: y * (2 if torch.compiler.is_exporting() else 1))
    with pytest.raises(InputError, match="differs from the module: 'output' is off by 1"):
        quantkit.quantize(module, tmp_path / "small", data=torch.randn(4, 32))
    assert not list(tmp_path.iterdir())


def test_a_failed_trace_names_the_operation(tmp_path, torch):
    module = linear_with(torch, lambda y: y + torch.special.zeta(y.abs() + 2, 2.0))
    with pytest.raises(InputError, match="zeta"):
        quantkit.quantize(module, tmp_path / "small", data=torch.randn(4, 32))


def test_a_branch_on_values_is_refused_with_the_way_out(tmp_path, torch):
    module = linear_with(torch, lambda y: y if y.sum() > 0 else -y)
    with pytest.raises(InputError, match="depends on a tensor's values"):
        quantkit.quantize(module, tmp_path / "small", data=torch.randn(4, 32))


def test_an_axis_whose_size_the_module_branches_on_is_fixed(tmp_path, torch):
    module = linear_with(torch, lambda y: y if y.shape[1] > 8 else -y)
    model = quantkit.load(quantkit.quantize(module, tmp_path / "small", data=torch.randn(4, 10, 32)))
    assert model(np.zeros((7, 10, 32))).shape == (7, 10, 32)
    with pytest.raises(InputError, match=r"\[any, 10, 32\]"):
        model(np.zeros((7, 6, 32)))


def test_a_module_that_mixes_its_samples_draws_a_warning(tmp_path, torch):
    with pytest.warns(QuantkitWarning, match="batch_first"):
        quantkit.quantize(torch.nn.GRU(32, 32), tmp_path / "small", data=torch.randn(6, 4, 32))


NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, 32)

    def forward(self, x, gain=2):
        return gain * self.layer(x)

def narrow():
    return Net(16)

def right():
    return Net(32)

def longer():
    return torch.nn.Sequential(Net(32))
"""


@pytest.mark.parametrize(
    ("name", "arrays", "words"),
    [
        ("Net", {"x": (4, 32)}, ("no arguments", "width")),
        ("narrow", {"x": (4, 32)}, ("layer.weight", "size mismatch")),
        ("longer", {"x": (4, 32)}, ("lacks", "0.layer.weight")),
        ("right", None, ("--data", "x")),
        ("right", {"x": (4, 32), "mask": (4,)}, ("'mask'", "forward")),
        ("right", {"x": (4, 30)}, ("bad_net.py, line 10", "cannot be multiplied")),
    ],
)
def test_a_module_that_does_not_fit_is_refused(name, arrays, words, cli, tmp_path, torch, monkeypatch):
    from safetensors.torch import save_file

    monkeypatch.delitem(sys.modules, "bad_net", raising=False)
    (tmp_path / "bad_net.py").write_text(NET)
    save_file({"module.layer.weight": torch.randn(32, 32), "module.layer.bias": torch.randn(32)}, "m.safetensors")
    np.savez("x.npz", **{key: np.ones(shape) for key, shape in (arrays or {}).items()})
    data = ("--data", "x.npz") if arrays else ()
    assert cli("quantize", "m.safetensors", "--architecture", f"bad_net.py:{name}", *data).refused(*words)


@pytest.mark.parametrize("name", ["deberta-v2", "opt", "swin", "convnext", "mobilenetv3"])
def test_a_model_of_no_known_family_goes_the_same_way_by_itself(name, cli, tmp_path, torch):
    from support import library_models

    module = library_models.save(name, tmp_path / "m", write_model("bert-embeddings", tmp_path / "tokenizer"))
    quantized = cli("quantize", "m")
    assert (quantized.status, "warning" in quantized.err) == (0, False), quantized.err
    report = cli("eval", "--limit", 4, "--json").json
    assert report["task"] == {"deberta-v2": "text-classification", "opt": "causal-lm"}.get(name, "image-classification")
    assert int8_share("m-int8") > 0.9
    x = torch.randint(5, 100, (3, 150)) if name in ("deberta-v2", "opt") else torch.randn(3, 3, 112, 112)
    theirs = module(x)
    assert difference(float_model("m-int8")(x), getattr(theirs, "logits", theirs)) < 1e-3


@pytest.mark.parametrize("kind", ["mt5", "clip"])
def test_a_model_with_two_kinds_of_input_asks_for_them_and_is_traced_on_them(kind, cli, tmp_path, torch):
    import transformers

    torch.manual_seed(0)
    inputs = {"input_ids": torch.randint(5, 90, (4, 9))}
    if kind == "mt5":
        sizes = {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 4}
        module, output = transformers.MT5ForConditionalGeneration(transformers.MT5Config(**sizes)), "logits"
        inputs[second := "decoder_input_ids"] = torch.randint(5, 90, (4, 6))
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
        text, vision = {"vocab_size": 96, "eos_token_id": 2, **sizes}, {"image_size": 32, "patch_size": 8, **sizes}
        module = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
        inputs[second := "pixel_values"], output = torch.randn(4, 3, 32, 32), "image_embeds"
    module.eval().save_pretrained("m")
    assert kind == "clip" or f"input_ids, {second}" in " ".join(cli("quantize", "m").err.split())
    np.savez("x.npz", **inputs, labels=np.zeros(4))
    assert cli("quantize", "m", "--data", "x.npz", "--force").status == 0
    ours = float_model("m-int8")(**{name: x[:1] for name, x in inputs.items()})
    assert difference(ours[output] if kind == "clip" else ours, module(**inputs)[output][:1]) < 1e-4
    assert 0 < cli("eval", "--json").json["metrics"]["relative_error"]["value"] < 0.1


def test_a_model_that_padding_changes_encodes_each_text_as_if_alone(tmp_path, torch):
    import transformers

    folder = write_model("bert-embeddings", tmp_path / "m")
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    sizes = dict.fromkeys(("hidden_size", "embedding_size", "intermediate_size"), 64)
    config = transformers.ConvBertConfig(
        vocab_size=vocabulary, num_hidden_layers=1, num_attention_heads=4, initializer_range=0.15, **sizes
    )
    transformers.ConvBertModel(config).save_pretrained(folder)
    model, texts = (
        quantkit.load(quantkit.quantize(folder, tmp_path / "small")),
        ["the cat", "the cat sat on the mat " * 3],
    )
    np.testing.assert_allclose(model.encode(texts), model.encode(texts, batch_size=1), atol=1e-5)


def test_code_in_a_models_folder_is_never_run(cli, tmp_path):
    folder = write_model("llama", tmp_path / "m")
    (folder / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto = {"AutoConfig": "modeling.Config", "AutoModel": "modeling.Model"}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "mine", "architectures": ["Model"], "auto_map": auto})
    )
    assert "never run" in " ".join(cli("quantize", "m").err.split())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("size", [(640, 480), (200, 900), (801, 800), (1000, 333)])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("Detr", {}), ("EfficientNet", {}), ("EfficientNet", {"rescale_offset": True, "include_top": False})],
)
def test_images_are_prepared_as_transformers_prepares_them(kind, settings, size, tmp_path):
    import transformers

    from quantkit.data.preprocess.images import load_image_processor
    from quantkit.data.synthetic import synthetic_image

    processor, image = getattr(transformers, f"{kind}ImageProcessorPil")(**settings), synthetic_image("a").resize(size)
    processor.save_pretrained(tmp_path)
    ours = load_image_processor(tmp_path)(image, "image")["pixel_values"]
    np.testing.assert_allclose(ours, processor(image)["pixel_values"][0], atol=1e-4)


def test_the_manuals_first_example_runs_as_written(cli, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "own-model.md").read_text(encoding="utf-8")
    first, commands = re.findall(r"```(?:python|sh)\n(.*?)```", page, re.DOTALL)[:2]
    (tmp_path / "net.py").write_text(first)
    subprocess.run(
        [
            sys.executable,
            "-c",
            "import numpy as np, net; from safetensors.torch import save_file\n"
            "save_file(net.Net().state_dict(), 'model.safetensors'); np.savez('x.npz', x=np.random.rand(8, 5, 32))",
        ],
        check=True,
    )
    monkeypatch.delitem(sys.modules, "net", raising=False)
    assert [cli(*line.split("#")[0].split()[1:]).status for line in commands.splitlines()] == [0, 0]


@pytest.mark.hub
def test_minilms_onnx_file_gives_the_embeddings_of_its_safetensors():
    texts = ["The ferry left at 6:45, and by noon the fog had lifted.", "Dull."]
    imported, built_in = (
        quantkit.load(f"{owner}/all-MiniLM-L6-v2").encode(texts) for owner in ("Xenova", "sentence-transformers")
    )
    np.testing.assert_allclose(imported / np.linalg.norm(imported, axis=1, keepdims=True), built_in, atol=1e-5)
