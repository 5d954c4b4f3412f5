import numpy as np
import pytest

import quantkit
from quantkit.data import prompt_tokens
from support.files import edit_tensors
from support.tiny import write_model

PROMPT = "the cat sat on"


@pytest.fixture
def model(tmp_path):
    return write_model("llama", tmp_path / "tiny")


def test_it_continues_as_generate_does(cli, model):
    found = cli("run", model, "--prompt", PROMPT, "--max-new-tokens", 6, "--json").json
    ids = np.array([prompt_tokens(model, PROMPT, False)])
    assert found["tokens"] == quantkit.load(model).generate(ids, 6, stop_at_eos=True)[0].tolist()
    assert found["prompt_tokens"] == ids.size
    assert found["environment"].keys() >= {"backend", "kernels", "threads"}


def test_streamed_text_is_the_whole_text(model):
    pieces = []
    result = quantkit.run(model, PROMPT, max_new_tokens=12, on_text=pieces.append)
    assert "".join(pieces) == result["text"] != ""


def test_a_prompt_from_a_file(cli, model, tmp_path):
    (tmp_path / "prompt.txt").write_text(PROMPT, encoding="utf-16")
    from_file, from_flag = (cli("run", model, *how).out for how in (["--input", "prompt.txt"], ["--prompt", PROMPT]))
    assert from_file == from_flag != "\n"


def test_sampling_follows_the_seed(model):
    first, again, other = (quantkit.run(model, PROMPT, temperature=2, seed=seed)["tokens"] for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("narrowed", [("--top-k", 1), ("--top-p", 1e-6)])
def test_the_narrowest_sampling_is_greedy(cli, model, narrowed):
    command = ("run", model, "--prompt", PROMPT, "--max-new-tokens", 8)
    assert (
        cli(*command, "--temperature", 2, *narrowed).out == cli(*command).out != cli(*command, "--temperature", 2).out
    )


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ([], "--prompt"),
        (["--prompt", "a", "--input", "b"], "either"),
        (["--input", "absent.txt"], "absent.txt"),
        (["--prompt", "a", "--max-new-tokens", 100_000], "positions"),
        (["--prompt", "a", "--max-new-tokens", -1], "--max-new-tokens"),
        (["--prompt", "a", "--temperature", "nan"], "temperature"),
        (["--prompt", "a", "--threads", 0], "threads"),
        (["--prompt", "a", "--backend", "nativ"], "native"),
    ],
)
def test_refusals(cli, model, flags, word):
    assert cli("run", model, *flags).refused(word)


def test_an_output_that_is_not_finite_gets_a_warning(cli, tmp_path):
    model = write_model("bert-tagger", tmp_path / "tagger")
    assert "NaN" not in cli("run", model, "--prompt", PROMPT).err
    edit_tensors(model, lambda tensors: tensors["classifier.bias"].fill(np.nan))
    assert "NaN or infinite" in cli("run", model, "--prompt", PROMPT).err
