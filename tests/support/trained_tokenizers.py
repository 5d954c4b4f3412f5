"""Tokenizers of the kinds that GGUF holds, trained on quantkit's built-in text. Each has `SIZE` ids at most."""

import io
import json
from collections import Counter
from importlib.resources import files

from support import tiny_tokenizers

SIZE = 704
TEXT = (files("quantkit.data") / "builtin/evaluation.txt").read_text(encoding="utf-8")
AWKWARD = (
    "  It's 12345.678 o'clock, I'M SURE!\n\n\tna\u00efve \u6a21\u578b \U0001f999  camelCase a/b\r\n 1 22 333   end "
)

_LETTERS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_OTHERS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEMPLATE = (("SpecialToken", "<s>"), ("Sequence", "A"), ("Sequence", "B"))
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_CASED_WITH_SUFFIXES = _CASED.replace("]+|[", f"]+{_SUFFIX}|[", 1).replace(r"]*|\p{N}", rf"]*{_SUFFIX}|\p{{N}}{{1,3}}")
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
_WORDS, _DIGITS = _BYTES | {"use_regex": True}, {"type": "Digits", "individual_digits": True}
_CODER = ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+")
# By llama.cpp's name: the steps or patterns that split text, and whether whole words skip the merges and a text gets a
# BOS.
SPLITS = {
    "gpt-2": ([_WORDS], False),
    "smollm": ([_DIGITS, _WORDS], False),
    "qwen2": ([_LETTERS + r"\p{N}" + _OTHERS, _BYTES], False),
    "qwen35": (
        [_LETTERS.replace(r"\p{L}+", r"[\p{L}\p{M}]+") + r"\p{N}" + _OTHERS.replace("L}", r"L}\p{M}"), _BYTES],
        False,
    ),
    "dbrx": ([_LETTERS + r"\p{N}{1,3}" + _OTHERS, _BYTES], False),
    "llama-bpe": ([_LETTERS + r"\p{N}{1,3}" + _OTHERS, _BYTES], True),
    "tekken": ([_CASED, _BYTES], True),
    "gpt-4o": ([_CASED_WITH_SUFFIXES, _BYTES], False),
    "deepseek-coder": ([*_CODER, _DIGITS, _BYTES], False),
}
# llama.cpp has a name for this one, but splits text in another way under it.
_FALCON3 = ([{"type": "Punctuation", "behavior": "Contiguous"}, _WORDS, _DIGITS], False)


def _settings(folder, name="PreTrainedTokenizerFast"):
    settings = {"tokenizer_class": name, "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")


def isolating(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _commonest_runs():
    """Every byte, and then runs of them that may cross words, so that the way of splitting shows in the ids."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    names = {byte: chr(byte) for byte in printable} | {byte: chr(256 + index) for index, byte in enumerate(others)}
    text = "".join(names[byte] for byte in (TEXT + AWKWARD * 25).encode())
    runs = Counter(text[start : start + size] for size in (2, 3, 4) for start in range(len(text) - size))
    return list(names.values()), [run for run, _ in runs.most_common(SIZE - 256 - 7)]


def write_byte_level(folder, split):
    (steps, newer), (letters, runs) = (SPLITS | {"falcon3": _FALCON3})[split], _commonest_runs()
    spec, special = tiny_tokenizers.chat()["tokenizer.json"], ["<unk>", "<s>", "</s>"]
    for added, text in zip(spec["added_tokens"], special, strict=True):
        added["content"] = text
    vocabulary = {token: index for index, token in enumerate([*special, *letters, *runs])}
    merges = [[run[:-1], run[-1]] for run in runs]
    spec["model"] = {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": newer}
    steps = [isolating(step) if isinstance(step, str) else step for step in steps]
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    if newer:
        bos, first, second = ({kind: {"id": name, "type_id": 0}} for kind, name in _TEMPLATE)
        spec["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [bos, first],
            "pair": [bos, first, bos, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        }
    (folder / "tokenizer.json").write_text(json.dumps(spec), encoding="utf-8")
    _settings(folder)


def write_sentencepiece(folder, converted=False, legacy=True, **options):
    """As Llama 2's was trained. `converted`, transformers also saves it as tokenizer.json.

    It converts in one way for a Llama, and in another where the folder's config is Mistral's.
    """
    import sentencepiece

    llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        vocab_size=SIZE,
        minloglevel=2,
        **llama | {"remove_extra_whitespaces": False} | options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer.json").unlink(missing_ok=True)
    _settings(folder, "LlamaTokenizer")
    if converted:
        import transformers

        transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True, legacy=legacy).save_pretrained(folder)
        file = folder / "tokenizer_config.json"  # transformers reads `legacy` from here, but does not save it
        file.write_text(json.dumps(json.loads(file.read_text(encoding="utf-8")) | {"legacy": legacy}), encoding="utf-8")


def write_gemma(folder):
    """As Gemma's: a tokenizer.model that puts no space first, and the tokenizer.json that transformers makes of it."""
    import transformers

    write_sentencepiece(folder, add_dummy_prefix=False)
    _settings(folder, "GemmaTokenizer")
    tokens = {"pad_token": "<unk>", "mask_token": "<unk>"}
    transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True, **tokens).save_pretrained(folder)
