"""The CUDA backend beside cuBLAS and transformers in bf16, on one card in one run. It needs torch and transformers.

python scripts/benchmark_gpu.py matmuls
python scripts/benchmark_gpu.py write FOLDER    # 24 GB: a seeded model of Llama-3-8B's shape, and its `fast` form
python scripts/benchmark_gpu.py model FOLDER
python scripts/benchmark_gpu.py calibrate FOLDER    # W4A16 with `accurate` and `best`, on a few blocks of that shape
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch

import quantkit
from quantkit import QTensor, Scheme
from quantkit.architectures.generation import decode
from quantkit.architectures.model import Model
from quantkit.backends import get_backend
from quantkit.backends.specs import LinearSpec
from quantkit.data import DataOptions
from quantkit.quant import InputPlan
from quantkit.workflows.evaluate import measure
from quantkit.workflows.model_pair import open_pair
from quantkit.workflows.options import ExecutionOptions

LLAMA_3_8B: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
PROMPT_TOKENS, NEW_TOKENS = 2048, 128
WINDOW, WINDOWS = 512, 63  # 32,193 predictions
CALIBRATION_WINDOWS = 300  # more than any preset takes
COPIES = 8  # of a weight, taken in turn, so that none is found in the L2 cache
ROUNDS = 9

Work = Callable[[], object]


def seconds(work: Work) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def interleave(*works: Work) -> list[float]:
    """The median seconds of each work, interleaved, after a round to warm up."""
    rounds = [[seconds(work) for work in works] for _ in range(1 + ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def bandwidth() -> float:
    """The bytes read and written per second by a large copy."""
    source = torch.randn(2**29, device="cuda")
    target = torch.empty_like(source)
    return 8 * source.nbytes / interleave(lambda: [target.copy_(source) for _ in range(4)])[0]


def torch_graph(step: Work) -> Work:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def matmul(rows: int, outputs: int, inputs: int, scheme: Scheme) -> None:
    """Time a matmul beside cuBLAS, both as CUDA graphs. Ours includes quantizing its float32 activations."""
    ops, repeats = get_backend("cuda"), 20 if rows < 100 else 1
    weight, x = torch.randn(outputs, inputs, device="cuda") / inputs**0.5, torch.randn(rows, inputs, device="cuda")
    our_weight, our_x = (cupy.asarray(tensor) for tensor in (weight, x))
    spec = LinearSpec(QTensor.quantize(our_weight, scheme), plan=InputPlan("dynamic"))
    layers = [ops.pack_linear(spec) for _ in range(COPIES)] * repeats
    weights, their_x = [weight.bfloat16() for _ in range(COPIES)] * repeats, x.bfloat16()
    exact = x @ weight.T
    error = float((torch.as_tensor(ops.linear(our_x, layers[0]), device="cuda") - exact).norm() / exact.norm())
    ours, theirs = interleave(
        ops.record(lambda: [ops.linear(our_x, layer) for layer in layers]),
        torch_graph(lambda: [torch.nn.functional.linear(their_x, each) for each in weights]),
    )
    print(
        f"{rows} x {outputs} x {inputs}, {scheme}: {ours / len(layers) * 1e6:.1f} us, "
        f"cuBLAS bf16 {theirs / len(layers) * 1e6:.1f} us: {theirs / ours:.2f} times as fast (error {error:.3f})"
    )


def matmuls() -> None:
    for scheme in (Scheme("channel"), Scheme("block", 32), Scheme("block", 64, bits=4)):
        for rows in (8192, 1):
            matmul(rows, 14336, 4096, scheme)
    for rows in (8192, 1):
        matmul(rows, 4096, 14336, Scheme("channel"))


def seeded_peer(layers: int) -> Any:
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(**LLAMA_3_8B, num_hidden_layers=layers)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save(peer: Any, folder: Path) -> None:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    from support import tiny_tokenizers

    peer.save_pretrained(folder)
    for name, content in tiny_tokenizers.chat().items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")


def token_ids(rows: int, length: int) -> np.ndarray:
    return np.random.default_rng(rows).integers(LLAMA_3_8B["vocab_size"], size=(rows, length))


def prompt(model: Model, peer: Any) -> None:
    """Time a prefill: from ids on the host to the first new token, with the KV cache filled."""
    ids = token_ids(1, PROMPT_TOKENS)

    @torch.inference_mode()
    def by_peer() -> int:
        return int(peer(torch.as_tensor(ids).cuda(), use_cache=True, logits_to_keep=1).logits.argmax())

    ours, theirs = interleave(lambda: model.generate(ids, 1), by_peer)
    print(
        f"prompt of {PROMPT_TOKENS}: {ours * 1e3:.1f} ms, transformers bf16 {theirs * 1e3:.1f} ms: "
        f"{theirs / ours:.2f} times as fast"
    )


def decoding(model: Model, context: int, rate: float) -> None:
    """Time decoding. The roofline is the time to read each weight once at `rate`, not counting the KV cache."""
    network = model.network
    weights = sum(layer.source.nbytes for layer in network.modules() if isinstance(layer, quantkit.nn.Linear))
    steps = decode(network, model.backend, {"input_ids": token_ids(1, context)}, 3 + NEW_TOKENS)
    next(steps), next(steps)  # the prompt, and the step that is recorded
    each = seconds(lambda: list(islice(steps, NEW_TOKENS))) / NEW_TOKENS
    print(
        f"decode after {context} tokens: {each * 1e3:.2f} ms a token, {1 / each:.0f} tokens/s; "
        f"{weights / 1e9:.2f} GB of weights: {weights / rate / each:.1%} of the roofline"
    )


@contextmanager
def stopwatch(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{what}: {time.perf_counter() - start:.1f} s")


def write(folder: Path, layers: int) -> None:
    with stopwatch("write the float model"):
        save(seeded_peer(layers), folder / "float")
    torch.cuda.empty_cache()
    data = folder / "tokens.npz"
    np.savez(data, input_ids=token_ids(WINDOWS, WINDOW))
    with stopwatch("quantize with fast, on 4 windows"):
        quantkit.quantize(
            folder / "float", folder / "fast", preset="fast", data=data, limit=4, backend="cuda", force=True
        )


def whole_model(folder: Path) -> None:
    data = folder / "tokens.npz"
    with stopwatch("verify and load both models"):
        pair = open_pair(folder / "fast")
        measure(pair, DataOptions(data=data, limit=1), ExecutionOptions("cuda"))
    assert pair.quantized_network is not None
    model, rate = Model(pair.quantized_network, get_backend("cuda")), bandwidth()
    print(f"bandwidth of a copy: {rate / 1e12:.2f} TB/s")
    prompt(model, seeded_peer(len(pair.quantized_network.blocks)))
    for context in (128, PROMPT_TOKENS):
        decoding(model, context, rate)
    torch.cuda.empty_cache()
    for precision in ("f32", "bf16"):
        engine = ExecutionOptions("cuda", float_precision=precision)
        if precision != "f32":
            pair.original.network.release()
            measure(pair, DataOptions(data=data, limit=1), engine)
        with stopwatch(f"eval after loading, float side in {precision}"):
            report = measure(pair, DataOptions(data=data), engine)
        print(f"  {report.samples:,} tokens scored, KL {report.metrics['kl'].value:.5f}")


def calibrate(folder: Path) -> None:
    """Time whole runs on two depths, and extend the line through them to 32 blocks. The first run warms up."""
    data, depths = folder / "calibration.npz", (1, 3)
    for layers in depths:
        save(seeded_peer(layers), folder / f"blocks-{layers}")
    torch.cuda.empty_cache()
    np.savez(data, input_ids=token_ids(CALIBRATION_WINDOWS, WINDOW))

    def run(preset: str, layers: int, **options: Any) -> float:
        options |= {"scheme": "W4A16", "preset": preset, "data": data, "backend": "cuda", "force": True}
        return seconds(lambda: quantkit.quantize(folder / f"blocks-{layers}", folder / "int4", **options))

    run("best", 1, limit=8, own_text=0)
    for preset in ("accurate", "best"):
        few, more = (run(preset, layers) for layers in depths)
        whole = few + (32 - depths[0]) * (more - few) / (depths[1] - depths[0])
        print(f"{preset}: {few:.1f} s and {more:.1f} s for {depths} blocks, so about {whole / 60:.1f} minutes for 32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("matmuls")
    parts.add_parser("model").add_argument("folder", type=Path)
    parts.add_parser("calibrate").add_argument("folder", type=Path)
    writing = parts.add_parser("write")
    writing.add_argument("folder", type=Path)
    writing.add_argument("--layers", type=int, default=32)
    arguments = parser.parse_args()
    print(f"{get_backend('cuda').kernels}, torch {torch.__version__}")
    if arguments.part == "matmuls":
        matmuls()
    elif arguments.part == "write":
        write(arguments.folder, arguments.layers)
    elif arguments.part == "calibrate":
        calibrate(arguments.folder)
    else:
        whole_model(arguments.folder)


if __name__ == "__main__":
    main()
