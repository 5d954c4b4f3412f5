"""`--architecture`. The examples of docs/nn-models.md are run as they are written."""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit import InputError, nn
from quantkit.architectures import Architecture
from support import tiny, tiny_tokenizers
from support.files import write_tensors
from support.tiny_plan import Plan

PAGE = (Path(__file__).parents[2] / "docs" / "nn-models.md").read_text(encoding="utf-8")
NET, CHECK, CLASSIFIER = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
NET_COMMANDS, CLASSIFIER_COMMANDS = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = Plan()
    plan.layer("0", 32, 3, 3, 3, bias=False)
    plan.batch_norm("1", 32)
    plan.layer("4", 64, 32, 3, 3)
    plan.layer("8", 10, 64)
    write_tensors(tmp_path / "net.safetensors", dict(plan.tensors()))
    np.savez("samples.npz", input=np.random.default_rng(0).standard_normal((12, 3, 10, 14), np.float32))
    Path("my_net.py").write_text(NET)
    yield
    for name in ("my_net", "my_classifier"):
        sys.modules.pop(name, None)


def run_all(cli, commands):
    outcomes = [cli(*shlex.split(line)[1:], "--json") for line in commands.splitlines()]
    assert [outcome.status for outcome in outcomes] == [0] * len(outcomes), [outcome.err for outcome in outcomes]
    return [outcome.json for outcome in outcomes]


def checked_logits():
    exec(CHECK, scope := {})
    return scope["logits"]


def test_the_array_example(cli):
    _, report = run_all(cli, NET_COMMANDS)
    expected = checked_logits()
    actual = quantkit.load("net-int8", architecture="my_net.py:build")(np.load("samples.npz")["input"])
    decibels = 10 * np.log10((expected**2).sum() / ((actual - expected) ** 2).sum())
    assert report["task"] == "tensors"
    assert 30 < report["metrics"]["sqnr_db"]["value"] == pytest.approx(decibels, abs=0.5)


def test_a_file_needs_no_name_that_import_takes():
    Path("my net-2.py").write_text(NET)
    assert quantkit.load("net.safetensors", architecture="my net-2.py:build").task == "tensors"


@pytest.mark.peer
def test_the_array_example_is_the_torch_model_that_it_names():
    import torch
    from safetensors.torch import load_file

    model = eval(re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1], dict(vars(torch.nn))).eval()
    model.load_state_dict(load_file("net.safetensors"))
    expected = model(torch.from_numpy(np.load("samples.npz")["input"])).detach()
    np.testing.assert_allclose(checked_logits(), expected, atol=1e-5)


def test_the_classifier_example(cli):
    plan = Plan({"vocabulary": tiny_tokenizers.VOCABULARY, "width": 32, "depth": 2}, tiny_tokenizers.gpt2())
    plan.layer("table", tiny_tokenizers.VOCABULARY, 32, bias=False)
    plan.layer("classifier", 3, 32)
    for index in range(2):
        plan.norm(f"blocks.{index}.norm", 32)
        plan.layer(f"blocks.{index}.up", 128, 32)
        plan.layer(f"blocks.{index}.down", 32, 128)
    tiny.write_plan(plan, "topics")
    Path("my_classifier.py").write_text(CLASSIFIER)
    _, report, answer = run_all(cli, CLASSIFIER_COMMANDS)
    assert report["task"] == "text-classification"
    assert 0 < report["metrics"]["kl"]["value"] < 1e-3
    assert "news" in json.dumps(answer)


def test_signals_go_in_and_come_out_with_channels_first():
    layer = nn.Conv1d(np.random.default_rng(0).standard_normal((4, 3, 5)), stride=2)
    x = np.load("samples.npz")["input"][:, :, 0]
    assert np.array_equal(quantkit.load("net.safetensors", architecture=lambda config, weights: layer)(x), layer(x))


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("my_net", "module:factory"),
        ("absent:build", "No module named 'absent'"),
        ("absent.py:build", "no such file"),
        ("my_net:biuld", "my_net.py has no function or class 'biuld'"),
        ("json.py:build", "Rename your file"),
        ("net.v2.py:build", "another dot"),
        ("unfinished:build", "line 1"),
    ],
)
def test_a_factory_that_cannot_be_found_is_refused(cli, target, words):
    Path("json.py").write_text(NET)
    Path("unfinished.py").write_text("def build(")
    before = list(sys.path)
    assert cli("quantize", "net.safetensors", "--architecture", target).refused(words)
    assert sys.path == before
    assert not Path("net-int8").exists()


@pytest.mark.parametrize(
    ("made", "words"),
    [(None, "must return"), (Architecture(), "traits"), (nn.Embedding(np.ones((2, 2))), "model of tokens")],
)
def test_what_a_factory_returns_is_checked(made, words):
    with pytest.raises(InputError, match=words):
        quantkit.load("net.safetensors", architecture=lambda config, weights: made)


FAULTY = """import numpy as np
from quantkit import nn
{on_import}
class Net(nn.Module):
    def __init__(self, config, weights):
        self.last = weights.linear("8", 10, 64)
        {on_construction}
    def forward(self, ops, x):
        {in_forward}
"""


@pytest.mark.parametrize(
    ("place", "code", "words"),
    [
        ("on_import", "1 / 0", "line 3: ZeroDivisionError"),
        ("on_import", "import absent_package", "line 3: ModuleNotFoundError"),
        ("on_import", "raise SystemExit(1)", "line 3: SystemExit"),
        ("on_import", "def (", "line 3: SyntaxError"),
        ("on_construction", "open('absent.txt')", "line 7: FileNotFoundError"),
        ("on_construction", "weights.linear('8')", "line 7: TypeError"),
        ("in_forward", "return self.first.forward(ops, x)", "line 9: AttributeError"),
        ("in_forward", "return np.linalg.inv(np.ones(3))", "line 9: LinAlgError"),
    ],
)
def test_an_exception_in_the_users_code_names_its_file_and_line(cli, place, code, words):
    parts = dict.fromkeys(("on_import", "on_construction", "in_forward"), "pass") | {place: code}
    Path("my_net.py").write_text(FAULTY.format(**parts))
    assert cli("quantize", "net.safetensors").status == 0
    cli("eval", "net-int8", "--architecture", "my_net:Net", "--data", "samples.npz").refused(f"my_net.py, {words}")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("config, weights", "weights", "line 5: Net must take (config, weights)"),
        ("ops, x", "x", "line 8: Net.forward must take (ops, x)"),
        ("", "", "Net.forward must return a tensor"),
    ],
)
def test_code_that_quantkit_cannot_call_is_the_users_to_mend(cli, old, new, words):
    Path("my_net.py").write_text(FAULTY.format(on_import="", on_construction="", in_forward="pass").replace(old, new))
    assert cli("quantize", "net.safetensors").status == 0
    cli("eval", "net-int8", "--architecture", "my_net:Net", "--data", "samples.npz").refused(words)


def test_a_quantized_weight_that_is_read_as_an_array_is_reported_as_float(cli):
    Path("my_net.py").write_text(
        "from quantkit import nn\nbuild = lambda config, weights: nn.Linear(weights.array('8.weight', (10, 64)))"
    )
    np.savez("rows.npz", input=np.random.default_rng(0).standard_normal((12, 64), np.float32))
    assert cli("quantize", "net.safetensors").status == 0
    report = cli("eval", "net-int8", "--architecture", "my_net:build", "--data", "rows.npz", "--json").json
    assert report["quantized"]["arithmetic"] == "1 dequantized tensor in float32"
    assert any("'8.weight', through `weights.array`" in warning for warning in report["warnings"])
