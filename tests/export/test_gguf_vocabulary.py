"""Tokenizers as GGUF metadata. scripts/check_llama_cpp.py has llama.cpp tokenize with each kind."""

import json

import pytest

from quantkit import InputError, QuantkitWarning
from quantkit.architectures import Traits
from quantkit.export.gguf.vocabulary import chat_templates, vocabulary_of
from support import trained_tokenizers as trained

TRAITS = Traits("causal-lm", vocabulary=trained.SIZE, eos_tokens=(2, 0))


def vocabulary(folder):
    return {key.removeprefix("tokenizer.ggml."): value for key, value in vocabulary_of(folder, TRAITS).items()}


@pytest.mark.parametrize("split", trained.SPLITS)
def test_byte_level(tmp_path, split):
    trained.write_byte_level(tmp_path, split)
    found = vocabulary(tmp_path)
    assert (found["model"], found["pre"], found["add_bos_token"]) == ("gpt2", split, trained.SPLITS[split][1])
    assert (found["bos_token_id"], found["eos_token_id"], found["eot_token_id"]) == (1, 2, 0)
    assert (len(found["tokens"]), found["token_type"][-1]) == (trained.SIZE, 5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "the normalizer 'Lowercase'"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "splits or merges text unlike"),
        (
            {
                "pre_tokenizer": None,
                "decoder": None,
                "model": {"type": "WordLevel", "vocab": {"<unk>": 0, "a": 3}, "unk_token": "<unk>"},
            },
            "'WordLevel'",
        ),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_run_differently_is_refused(tmp_path, change, words):
    trained.write_byte_level(tmp_path, "gpt-2")
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | change))
    with pytest.raises(InputError, match=words):
        vocabulary(tmp_path)


def test_pieces_that_llama_cpp_would_merge_in_more_ways_get_a_warning(tmp_path):
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "c", "ab", "bc", "abc"]
    model = {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "byte_fallback": True}
    model["merges"] = [["b", "c"], ["a", "b"], ["ab", "c"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    with pytest.warns(QuantkitWarning, match="'a', 'bc'"):
        assert vocabulary(tmp_path)["scores"][259:262] == [-1, 0, -2]


def test_named_chat_templates(tmp_path):
    templates = [{"name": "default", "template": "a"}, {"name": "tool-use", "template": "b"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    assert chat_templates(tmp_path) == {
        "tokenizer.chat_template": "a",
        "tokenizer.chat_template.tool_use": "b",
        "tokenizer.chat_templates": ["tool_use"],
    }


def test_a_damaged_sentencepiece_model_is_refused(tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\x0a\x7f\x0a")
    with pytest.raises(InputError, match="not a whole SentencePiece model"):
        vocabulary(tmp_path)


@pytest.mark.peer
@pytest.mark.filterwarnings("error::quantkit.QuantkitWarning")
@pytest.mark.parametrize("converted", [False, True])
def test_sentencepiece(tmp_path, converted):
    from sentencepiece import SentencePieceProcessor

    trained.write_sentencepiece(tmp_path, converted)
    found, theirs = vocabulary(tmp_path), SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert found["tokens"] == [theirs.id_to_piece(index) for index in range(trained.SIZE)]
    assert (found["model"], found["add_space_prefix"], found["add_bos_token"]) == ("llama", True, True)
    assert found["token_type"][:260] == [2, 3, 3, *[6] * 256, 1]
    merged = [index for index in range(259, trained.SIZE) if len(found["tokens"][index]) > 1]
    assert sorted(merged, key=found["scores"].__getitem__) == sorted(merged, key=theirs.get_score)


@pytest.mark.peer
def test_a_unigram_model_is_refused(tmp_path):
    trained.write_sentencepiece(tmp_path, model_type="unigram")
    with pytest.raises(InputError, match="would tokenize differently"):
        vocabulary(tmp_path)
