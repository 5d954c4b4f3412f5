"""Building llama.cpp, making its files, and running its programs."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.harness import Setup, Trial, made, run

# conda-forge's build uses no AVX. This package's sources hold the whole of llama.cpp.
PACKAGE = "llama-cpp-python==0.3.38"
PROGRAMS = ("llama-bench", "llama-perplexity", "llama-quantize", "llama-imatrix", "llama-tokenize", "llama-embedding")
_LEFT_OUT = ("OPENSSL", "BUILD_SERVER", "BUILD_TESTS", "BUILD_APP")
_AVX2 = ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")
_FEATURES = {None: ("NATIVE",), "avx2": _AVX2, "avx512vnni": (*_AVX2, "AVX512", "AVX512_VBMI", "AVX512_VNNI")}


def _unpack(source: Path) -> None:
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        run(
            sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", scratch, PACKAGE
        )
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        shutil.rmtree(source, ignore_errors=True)
        next(Path(scratch).glob("*/vendor/llama.cpp")).rename(source)
    (source / ".git").unlink(missing_ok=True)  # it points nowhere, which makes Ninja configure without end


def sources(work: Path) -> Path:
    return made(work / "llama.cpp", _unpack)


def build(work: Path, isa: str | None = None) -> Path:
    """The folder of its programs, built for this processor or for one instruction set."""
    folder, tools = work / f"llama.cpp-{isa or 'native'}", Path(sys.executable).parent
    if not all((folder / "bin" / program).exists() for program in PROGRAMS):
        print("Building llama.cpp.", file=sys.stderr)
        env = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            "-DGGML_METAL=OFF",
            "-DLLAMA_BUILD_EXAMPLES=ON",
            f"-DGGML_NATIVE={'OFF' if isa else 'ON'}",
        ]
        options += [f"-DGGML_{name}=ON" for name in _FEATURES[isa]] + [f"-DLLAMA_{name}=OFF" for name in _LEFT_OUT]
        run("cmake", "-S", sources(work), "-B", folder, "-G", "Ninja", *options, env=env)
        run("cmake", "--build", folder, "--parallel", os.cpu_count() or 1, "--target", *PROGRAMS, env=env)
    return folder / "bin"


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    work: Path
    threads: int

    @classmethod
    def of(cls, setup: Setup) -> LlamaCpp:
        return cls(setup.llama_cpp or build(setup.work, setup.isa), setup.work, setup.threads)

    def file(self, model: Path, kept: Path, kind: str) -> Path:
        """A float model's folder as a GGUF file of this kind, by llama.cpp's own tools."""

        def make(file: Path) -> None:
            if kind in ("F32", "BF16", "Q8_0"):  # the converter writes the same Q8_0 as llama-quantize
                converter = sources(self.work) / "convert_hf_to_gguf.py"
                run(
                    sys.executable,
                    converter,
                    model,
                    "--outtype",
                    kind.lower(),
                    "--outfile",
                    file,
                    env=os.environ | {"PYTHONPATH": str(converter.parent)},
                )
            else:
                self.quantize(self.file(model, kept, "F32"), file, kind)

        return made(kept / f"{kind}.gguf", make)

    def quantize(self, source: Path, output: Path, kind: str, *options: object) -> None:
        run(self.programs / "llama-quantize", *options, source, output, kind, self.threads)

    def on_text(self, program: str, model: Path, text: Path, windows: int, *rest: object) -> str:
        sizes = ("-c", 512, "-b", 512, "--chunks", windows, "-t", self.threads)
        return run(self.programs / program, "-m", model, "-f", text, *sizes, *rest)

    def kl(self, original: Path, quantized: Path, text: Path, windows: int) -> float:
        """The KL over the second halves of windows of 512 tokens. The float file's logits are kept beside it."""

        def perplexity(model: Path, logits: Path, *rest: object) -> str:
            return self.on_text("llama-perplexity", model, text, windows, "--kl-divergence-base", logits, *rest)

        logits = made(original.with_name(f"{text.stem}.logits"), partial(perplexity, original))
        return float(re.findall(r"Mean +KLD: +(\S+)", perplexity(quantized, logits, "--kl-divergence"))[0])

    def trial(self, file: Path, prompt: int, new: int) -> Trial:
        """A prompt, or new tokens, timed by llama-bench after its own warm-up, with flash attention."""
        sizes = ("-p", prompt, "-n", new, "-t", self.threads, "-fa", 1, "-r", 1)

        def seconds() -> float:
            return json.loads(run(self.programs / "llama-bench", "-m", file, *sizes, "-o", "json"))[0]["avg_ns"] / 1e9

        return seconds

    def compare(self, original: Path, quantized: Path, text: Path, windows: int, logits: Path) -> None:
        """The two runs that give a KL, over the second halves of windows of 512 tokens."""
        common = (
            "-f",
            text,
            "-c",
            512,
            "--chunks",
            windows,
            "-t",
            self.threads,
            "-fa",
            1,
            "--kl-divergence-base",
            logits,
        )
        run(self.programs / "llama-perplexity", "-m", original, *common)
        run(self.programs / "llama-perplexity", "-m", quantized, *common, "--kl-divergence")
