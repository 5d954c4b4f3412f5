"""Small tokenizers of each kind, as the JSON that the tokenizers package reads. None has over `VOCABULARY` ids."""

import string

VOCABULARY = 320
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] + '\n' + message['content'] }}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
_COMMON = "the of and to in is that it was for on with as he she they we you not but this are be at by from good bad"
_WORDS = _COMMON.split()
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_ROBERTA = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>", "cls": "<s>", "sep": "</s>"}


def _files(name, model, special, roles, settings=(), **stages):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": index, "content": token, **flags, "special": True} for index, token in enumerate(special)]
    absent = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"))
    tokens = {f"{role}_token": token for role, token in roles.items()}
    return {
        "tokenizer.json": {"version": "1.0", "added_tokens": added, **absent, **stages, "model": model},
        "tokenizer_config.json": {"tokenizer_class": name, **tokens, **dict(settings)},
    }


def _ids(tokens):
    return {token: index for index, token in enumerate(tokens)}


def _byte_pairs(special):
    """Every byte under GPT-2's printable names, and the merges that spell common words."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*special, *map(chr, printable), *map(chr, range(256, 512 - len(printable)))]
    spelt = dict.fromkeys(f"\u0120{word}"[: end + 2] for word in _WORDS for end in range(len(word)))
    merged = list(spelt)[: VOCABULARY - len(tokens)]
    unused = [f"<|unused{index}|>" for index in range(VOCABULARY - len(tokens) - len(merged))]
    merges = [[token[:-1], token[-1]] for token in merged]
    return {"type": "BPE", "vocab": _ids(tokens + merged + unused), "merges": merges}


def _roberta_frame():
    return {
        "type": "RobertaProcessing",
        "sep": ["</s>", 2],
        "cls": ["<s>", 0],
        "trim_offsets": True,
        "add_prefix_space": False,
    }


def chat():
    """Byte pairs with no BOS, and a ChatML template."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    roles = {"bos": special[1], "eos": special[2], "pad": special[0]}
    stages = {"pre_tokenizer": _BYTE_LEVEL, "decoder": _BYTE_LEVEL}
    settings = {"chat_template": CHAT_TEMPLATE}
    return _files("PreTrainedTokenizerFast", _byte_pairs(special), special, roles, settings, **stages)


def gpt2():
    special = ["<|endoftext|>"]
    roles = dict.fromkeys(("bos", "eos", "unk"), special[0])
    return _files("GPT2Tokenizer", _byte_pairs(special), special, roles, pre_tokenizer=_BYTE_LEVEL, decoder=_BYTE_LEVEL)


def roberta():
    special = list(dict.fromkeys(_ROBERTA.values()))
    stages = {"pre_tokenizer": _BYTE_LEVEL, "decoder": _BYTE_LEVEL, "post_processor": _roberta_frame()}
    return _files("RobertaTokenizer", _byte_pairs(special), special, _ROBERTA, **stages)


def unigram():
    special = list(dict.fromkeys(_ROBERTA.values()))
    pieces = [
        "\u2581",
        *(f"\u2581{word}" for word in _WORDS),
        *string.ascii_letters,
        *string.digits,
        *string.punctuation,
    ]
    scores = [[token, 0.0] for token in special] + [[piece, -3 - index / 100] for index, piece in enumerate(pieces)]
    spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always", "split": True}
    stages = {"pre_tokenizer": spaces, "decoder": spaces, "post_processor": _roberta_frame()}
    return _files("XLMRobertaTokenizer", {"type": "Unigram", "unk_id": 3, "vocab": scores}, special, _ROBERTA, **stages)


def word_pieces(name):
    """MPNet has BERT's word pieces inside RoBERTa's special tokens."""
    if name == "MPNetTokenizer":
        roles, frame = _ROBERTA | {"unk": "[UNK]"}, _roberta_frame()
    else:
        roles = {role: f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
        frame = {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]}
    special, letters = list(dict.fromkeys(roles.values())), string.ascii_lowercase + string.digits
    endings = [f"##{ending}" for ending in (*letters, "ing", "ed", "er", "ly", "es", "ion")]
    model = {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": _ids([*special, *string.punctuation, *letters, *endings, *_WORDS]),
    }
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    stages = {
        "normalizer": {"type": "BertNormalizer", **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": frame,
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }
    return _files(name, model, special, roles, {"do_lower_case": True}, **stages)


def letters():
    """The 32 symbols of a CTC model."""
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return {
        "vocab.json": _ids([*roles.values(), "|", *string.ascii_uppercase, "'"]),
        "tokenizer_config.json": {"tokenizer_class": "Wav2Vec2CTCTokenizer", "word_delimiter_token": "|", **roles},
    }
