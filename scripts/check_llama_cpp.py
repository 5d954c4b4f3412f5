"""Runs quantkit's GGUF exports in llama.cpp, and checks that `eval` reads files as it does.

    python scripts/check_llama_cpp.py PROGRAMS --text TEST [NAME...]

PROGRAMS is the folder with llama-perplexity, llama-tokenize and the other programs that scripts/benchmark builds. The
text is WikiText-2's test split. It needs the `peers` extra. Exits 1 if any check does not hold.
With a llama.cpp that was built with BLAS, set LLAMA_ARG_UBATCH=16: it runs larger batches with float activations.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from checks.harness import Finding

import quantkit
from quantkit.checkpoint.locate import locate
from quantkit.data.preprocess.tokenizer import load_tokenizer
from quantkit.quant.named_schemes import SCHEMES

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import trained_tokenizers as trained
from support.gguf_files import rewritten
from support.tiny import write_model
from support.tiny_decoders import DECODERS, WRAPPERS
from support.tiny_variants import VARIANTS

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
GRANITE, SMOLVLM = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
SEEDED_WINDOWS = 256  # in a tiny mixture of experts, a few changed routes make most of the KL
WINDOWS, WINDOW, SHORT_WINDOW = 8, 512, 128
TOLERANCE = 0.15
MIN_SAVED_LOG_PROBABILITY = -16  # llama-perplexity keeps no log-probability below this
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64}
TINY: dict[str, tuple[str, dict[str, Any]]] = {
    "8 heads over 2 KV heads": ("llama", {"hidden_size": 256, "num_attention_heads": 8}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    "rows of 100, left float": ("llama", {"intermediate_size": 100}),
    "Llama 3 rotary": ("llama", {"rope_scaling": _LLAMA3 | _STRETCHED}),
    "linear rotary": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "YaRN": ("qwen2", {"rope_scaling": {"rope_type": "yarn", **_STRETCHED}}),
    "YaRN with a gain": ("llama", {"rope_scaling": {"rope_type": "yarn", "attention_factor": 1.3, **_STRETCHED}}),
    "Mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "Qwen2": ("qwen2", {}),
    "Qwen3": ("qwen3", {}),
    "GPT-2": ("gpt2", {}),
    **{kind: (kind, {}) for kind in (*DECODERS, *WRAPPERS)},
    "Gemma 3 with the usual windows": ("gemma3_text", {"sliding_window_pattern": 6, "num_hidden_layers": 7}),
    **{name: VARIANTS[name] for name in ("gemma3-linear-rope", "gemma4-experts", "phi4-mini", "olmo3-yarn")},
}
# For the others, llama.cpp's converter takes only the tokenizers of known models.
CONVERTED = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "phi3",
    "granite",
    "granitemoe",
    "mixtral",
)
_T = "tokenizer.ggml."
# Changes to the keys of a valid file, as `rewritten` takes them. Some change what llama.cpp computes, and some do not.
EDITS: dict[str, dict[str, Any]] = {
    "no rope.freq_base": {"llama.rope.freq_base": None},
    "no KV head count": {"llama.attention.head_count_kv": None},
    "no norm epsilon": {"llama.attention.layer_norm_rms_epsilon": None},
    "no head sizes": dict.fromkeys(f"llama.attention.{part}_length" for part in ("key", "value")),
    "a scaling factor with no type": {"llama.rope.scaling.factor": 2.0},
    "a scaling factor of type none": {"llama.rope.scaling.factor": 2.0, "llama.rope.scaling.type": "none"},
    "rope.scale_linear": {"llama.rope.scale_linear": 2.0},
    "rope.scaling.attn_factor": {"llama.rope.scaling.attn_factor": 2.0},
    "rope.scaling.yarn_attn_factor": {"llama.rope.scaling.yarn_attn_factor": 2.0},
    "a sliding window": {"llama.attention.sliding_window": 4},
    "attention that is not causal": {"llama.attention.causal": False},
    "a signed block count": {"llama.block_count": np.int32(2)},
    "tokens shifted by one": {_T + "tokens": lambda tokens: tokens[1:] + tokens[:1]},
    "half of the merges": {_T + "merges": lambda merges: merges[: len(merges) // 2]},
    "no pre-tokenizer": {_T + "pre": None},
    "another name of its pre-tokenizer": {_T + "pre": "llama3"},
    "no add_bos_token": {_T + "add_bos_token": None},
    "no BOS id": {_T + "bos_token_id": None},
}


@dataclass(frozen=True)
class Bench:
    programs: Path
    source: Path
    text: Path
    work: Path
    threads: int
    windows: int = WINDOWS

    def run(self, program: str, *arguments: object) -> str:
        command = [sys.executable, self.source / program] if program.endswith(".py") else [self.programs / program]
        done = subprocess.run(list(map(str, [*command, *arguments])), capture_output=True, text=True, errors="replace")
        if done.returncode:
            sys.exit(f"{program} failed:\n{done.stderr[-2000:]}")
        return done.stdout

    def perplexity(self, file: Path, window: int, base: Path, *arguments: object) -> str:
        """Run llama-perplexity on each window's second half. It writes `base`, or with --kl-divergence reads it."""
        sizes = ("-c", window, "-b", window, "--chunks", self.windows, "-t", self.threads)
        return self.run(
            "llama-perplexity", "-m", file, "-f", self.text, *sizes, "--kl-divergence-base", base, *arguments
        )

    def their_kl(self, file: Path) -> float:
        base = self.baseline()[1]
        return float(re.findall(r"Mean +KLD: +(\S+)", self.perplexity(file, WINDOW, base, "--kl-divergence"))[0])

    def our_kl(self, model: Path) -> float:
        scoring: dict[str, Any] = {"limit": WINDOWS, "window": WINDOW, "min_context": WINDOW // 2}
        report = quantkit.evaluate(model, against=SMOLLM2, data=self.text, threads=self.threads, **scoring)
        return report.metrics["kl"].value

    def exported(self, model: str | Path, name: str, **options: Any) -> tuple[Path, Path]:
        """The quantized folder and its GGUF file. A folder that is already in `work` is used again."""
        small = self.work / name
        if not small.exists():
            quantkit.quantize(model, small, target="gguf", threads=self.threads, **options)
        return small, quantkit.export_model(small, format="gguf", output=self.work / f"{name}.gguf", force=True)

    def baseline(self) -> tuple[Path, Path]:
        """llama.cpp's own float file of SmolLM2, and its logits."""
        file = self.work / "SmolLM2-135M-Instruct-f32.gguf"
        base = file.with_suffix(".logits")
        if not base.exists():
            self.run("convert_hf_to_gguf.py", locate(SMOLLM2).folder, "--outtype", "f32", "--outfile", file)
            self.perplexity(file, WINDOW, self.work / "partial")
            (self.work / "partial").replace(base)
        return file, base

    def same_tokens(self, what: str, file: Path, encode: Callable[[str], list[int]]) -> Finding:
        text = self.text.read_text(encoding="utf-8")[:200_000].strip() + trained.TEXT + trained.AWKWARD
        (self.work / "text.txt").write_bytes(text.encode())
        theirs = json.loads(
            self.run("llama-tokenize", "-m", file, "-f", self.work / "text.txt", "--ids", "--no-escape")
        )
        ours = encode(text)
        return Finding(f"{what}: the same tokens", f"{len(ours):,} and {len(theirs):,} ids", ours == theirs)


def compare_kl(what: str, ours: float, theirs: float) -> Finding:
    return Finding(what, f"KL {ours:.3g} by quantkit, {theirs:.3g} by llama.cpp", abs(theirs / ours - 1) <= TOLERANCE)


def saved_predictions(file: Path) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and log-probabilities that llama-perplexity saved."""
    data = file.read_bytes()
    window, vocabulary, count = np.frombuffer(data, "<i4", 3, 8).tolist()
    tokens = np.frombuffer(data, "<i4", count * window, 20).reshape(count, window)
    rows = np.frombuffer(data, "<u2", offset=20 + tokens.nbytes).reshape(count, -1, vocabulary + vocabulary % 2 + 4)
    scale, least = np.split(rows[..., :4].copy().view("<f4").astype(float), 2, axis=2)
    return tokens, least + scale * rows[..., 4 : 4 + vocabulary]


def against_our_float(bench: Bench, what: str, original: str | Path, small: Path, file: Path) -> Finding:
    """Both engines against quantkit's float model, so that a setting which llama.cpp reads otherwise would show."""
    bench.perplexity(file, SHORT_WINDOW, bench.work / "short.logits")
    tokens, theirs = saved_predictions(bench.work / "short.logits")

    def predictions(model: str | Path) -> np.ndarray:
        logits = quantkit.load(model, threads=bench.threads)(tokens)[:, SHORT_WINDOW // 2 : -1].astype(float)
        logits -= logits.max(axis=2, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=2, keepdims=True))

    exact = predictions(original)
    weights = np.exp(exact) * (exact > MIN_SAVED_LOG_PROBABILITY)
    return compare_kl(what, *(float((weights * (exact - q)).sum(axis=2).mean()) for q in (predictions(small), theirs)))


def tiny_models(bench: Bench) -> Iterator[Finding]:
    bench = replace(bench, windows=SEEDED_WINDOWS)
    for index, (what, (kind, settings)) in enumerate(TINY.items()):
        original = write_model(kind, bench.work / f"tiny{index}", **settings)
        for bits in (8, 4):
            files = bench.exported(original, f"tiny{index}-{bits}", bits=bits)
            yield against_our_float(bench, f"tiny, {what}, Q{bits}_0", original, *files)


def schemes(bench: Bench) -> Iterator[Finding]:
    """Each named scheme on seeded models, and rotations. scripts/shipped_table.py has the schemes on real ones."""
    bench, wide = replace(bench, windows=32), {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    cases = [("llama", {}, {"scheme": name}) for name, scheme in SCHEMES.items() if scheme.target == "gguf"]
    cases += [
        ("qwen3_moe", {"moe_intermediate_size": 256}, {"scheme": "Q4_K_M", "rotate": rotate})
        for rotate in (False, True)
    ]
    cases += [
        (kind, {"tie_word_embeddings": tied}, {"scheme": "Q4_K_M", "rotate": True})
        for kind, tied in (("llama", False), ("qwen3", True))
    ]
    for index, (kind, settings, options) in enumerate(cases):
        original = write_model(kind, bench.work / f"wide{index}", **wide, **settings)
        files = bench.exported(original, f"wide{index}-quantized", preset="plain", **options)
        yield against_our_float(
            bench, f"{kind} as {options['scheme']}{', rotated' * options.get('rotate', False)}", original, *files
        )


def tokenizers(bench: Bench) -> Iterator[Finding]:
    import sentencepiece

    for name in (*trained.SPLITS, "sentencepiece", "converted Llama", "converted Mistral"):
        folder = write_model("mistral" if "Mistral" in name else "llama", bench.work / name, vocab_size=trained.SIZE)
        if name in trained.SPLITS:
            trained.write_byte_level(folder, name)
        else:
            trained.write_sentencepiece(folder, converted=name != "sentencepiece")
        if name == "sentencepiece":
            encode = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"), add_bos=True).encode
        else:
            encode = load_tokenizer(folder).encode
        yield bench.same_tokens(f"a {name} tokenizer", bench.exported(folder, f"{name}-8")[1], encode)
    for kind in ("gemma3_text", "gemma4_text"):
        folder = write_model(kind, bench.work / kind, vocab_size=trained.SIZE, vocab_size_per_layer_input=trained.SIZE)
        trained.write_gemma(folder)
        yield bench.same_tokens(
            f"a {kind} tokenizer", bench.exported(folder, f"{kind}-8")[1], load_tokenizer(folder).encode
        )


def refusal(file: Path, original: Path) -> str | None:
    try:
        quantkit.evaluate(file, against=original, limit=1, window=SHORT_WINDOW)
    except quantkit.InputError as error:
        return str(error).removeprefix(f"{file}: ")
    return None


def edited_files(bench: Bench) -> Iterator[Finding]:
    """`eval` refuses a file if and only if llama.cpp cannot run it, or gives other tokens or logits."""
    original = write_model("llama", bench.work / "edited", vocab_size=trained.SIZE, rope_theta=1e5)
    trained.write_byte_level(original, "llama-bpe")
    sound, text, saved = (
        bench.exported(original, "edited-8")[1],
        bench.work / "edited.txt",
        bench.work / "edited.logits",
    )
    text.write_text(trained.AWKWARD + trained.TEXT, encoding="utf-8")

    def output(file: Path) -> bytes | None:
        try:
            replace(bench, text=text).perplexity(file, SHORT_WINDOW, saved)
        except SystemExit:
            return None
        return saved.read_bytes()

    expected = output(sound)
    for what, keys in EDITS.items():
        file = rewritten(sound, bench.work / "edited.gguf", **keys)
        theirs, refused = output(file), refusal(file, original)
        ran = "fails" if theirs is None else "runs the same" if theirs == expected else "runs differently"
        measured = f"llama.cpp {ran}; eval {'refuses' if refused else 'measures'} it"
        yield Finding(f"a file with {what}", measured, bool(refused) == (theirs != expected))


def converted_files(bench: Bench) -> Iterator[Finding]:
    """llama.cpp's converter on tiny models.

    It writes YaRN's gain under a key that llama.cpp does not read, and leaves out a Gemma 3's sliding window pattern.
    """
    for index, (what, (kind, settings)) in enumerate(TINY.items()):
        if kind not in CONVERTED:
            continue
        original = write_model(kind, bench.work / f"theirs{index}", vocab_size=trained.SIZE, **settings)
        if kind.startswith("gemma"):
            trained.write_gemma(original)
        else:
            trained.write_sentencepiece(original, converted=kind in ("llama", "mistral"))
        file = bench.work / f"theirs{index}.gguf"
        bench.run("convert_hf_to_gguf.py", original, "--outtype", "f32", "--outfile", file)
        refused = refusal(file, original)
        expected = "gain" in what or (kind == "gemma3_text" and "usual" not in what)
        yield Finding(f"converted by llama.cpp, {what}", refused or "measured", bool(refused) == expected)


def smollm2(bench: Bench) -> Iterator[Finding]:
    small, file = bench.exported(SMOLLM2, "plain")
    yield bench.same_tokens("SmolLM2", file, load_tokenizer(small).encode)
    yield compare_kl("SmolLM2 as Q8_0", bench.our_kl(small), bench.their_kl(file))


def gpt2(bench: Bench) -> Iterator[Finding]:
    small, file = bench.exported(GPT2, "gpt2")
    yield bench.same_tokens("DistilGPT2", file, load_tokenizer(small).encode)
    yield against_our_float(bench, "DistilGPT2 as Q8_0", GPT2, small, file)


def public_models(bench: Bench) -> Iterator[Finding]:
    for model in (GRANITE, SMOLVLM):
        small, file = bench.exported(model, name := model.partition("/")[2])
        yield bench.same_tokens(name, file, load_tokenizer(small).encode)
        yield against_our_float(replace(bench, windows=32), f"{name} as Q8_0", model, small, file)


def embedders(bench: Bench) -> Iterator[Finding]:
    lines = [
        line.strip()[:300].strip() for line in bench.text.read_text(encoding="utf-8").splitlines() if len(line) > 80
    ][:200]
    (texts := bench.work / "texts.txt").write_text("\n".join(lines), encoding="utf-8")
    for index, model in enumerate((*EMBEDDERS, write_model("qwen3", bench.work / "qwen3-embedder", head="embeddings"))):
        (small, file), name = bench.exported(model, f"embedder{index}"), Path(model).name
        yield bench.same_tokens(name, file, load_tokenizer(small).encode)
        options = ("--embd-output-format", "array", "--no-escape", "-t", bench.threads, "-b", WINDOW)
        theirs = np.array(json.loads(bench.run("llama-embedding", "-m", file, "-f", texts, *options)))
        exact, ours = (quantkit.load(each, threads=bench.threads).encode(lines) for each in (model, small))
        errors = [_cosine_distance(exact, vectors) for vectors in (ours, theirs)]
        measured = "cosine distance {:.3g} by quantkit, {:.3g} by llama.cpp".format(*errors)
        yield Finding(f"{name} as Q8_0", measured, abs(errors[1] / errors[0] - 1) <= TOLERANCE)


def _cosine_distance(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.mean(1 - (a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))


_ALL = (
    tiny_models,
    schemes,
    tokenizers,
    edited_files,
    converted_files,
    smollm2,
    gpt2,
    public_models,
    embedders,
)
CHECKS = {check.__name__.replace("_", "-"): check for check in _ALL}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=Path, metavar="PROGRAMS")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(CHECKS)}")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--source", type=Path, help="llama.cpp's sources, if not PROGRAMS/../../llama.cpp")
    parser.add_argument("--work", type=Path, help="a folder in which to keep the models, for another run")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(CHECKS):
        parser.error(f"there is no check named {unknown.pop()}")
    source = options.source or options.programs.resolve().parents[1] / "llama.cpp"
    warnings.simplefilter("ignore", quantkit.QuantkitWarning)
    held = True
    print("| check | measured | holds |\n|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="quantkit-llama-cpp-") as temporary:
        work = options.work or Path(temporary)
        work.mkdir(parents=True, exist_ok=True)
        bench = Bench(options.programs, source, options.text, work, options.threads)
        for name in options.names or CHECKS:
            for finding in CHECKS[name](bench):
                print(f"| {finding.what} | {finding.measured} | {'yes' if finding.held else 'NO'} |", flush=True)
                held &= finding.held
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
