"""Tokenizers of the kinds that GGUF holds, trained on quantkit's built-in text. Each has `SIZE` ids at most."""

import io
import json
from importlib.resources import files

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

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
# By llama.cpp's name: the pattern that splits text, and whether whole words skip the merges and a text gets a BOS.
SPLITS = {
    "gpt-2": (None, False),
    "smollm": (None, False),
    "qwen2": (_LETTERS + r"\p{N}" + _OTHERS, False),
    "dbrx": (_LETTERS + r"\p{N}{1,3}" + _OTHERS, False),
    "llama-bpe": (_LETTERS + r"\p{N}{1,3}" + _OTHERS, True),
    "tekken": (_CASED, True),
}


def _settings(folder, name="PreTrainedTokenizerFast"):
    settings = {"tokenizer_class": name, "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")


def write_byte_level(folder, split):
    pattern, newer = SPLITS[split]
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] * (split == "smollm")
    tokenizer = Tokenizer(models.BPE(ignore_merges=newer))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=not pattern)])
    tokenizer.decoder = decoders.ByteLevel()
    if newer:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE - 4, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT, *[AWKWARD] * 20], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    _settings(folder)


def write_sentencepiece(folder, converted=False, **options):
    """As Llama 2's was trained. `converted`, transformers also saves it as tokenizer.json."""
    import sentencepiece

    llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        vocab_size=SIZE,
        remove_extra_whitespaces=False,
        minloglevel=2,
        **llama | options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer.json").unlink(missing_ok=True)
    _settings(folder, "LlamaTokenizer")
    if converted:
        import transformers

        transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
