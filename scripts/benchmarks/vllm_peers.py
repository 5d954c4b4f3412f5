"""AutoRound and llm-compressor. Their pins conflict, so each runs this file in an environment of its own."""

from __future__ import annotations

import subprocess
import sys
import sysconfig
from pathlib import Path

PACKAGES = {"AutoRound": "auto-round==0.16.*", "llm-compressor": "llmcompressor==0.14.*"}
SCHEMES = {"AutoRound": ("W4A16",), "llm-compressor": ("W8A8", "FP8", "W4A16")}
WINDOWS, WINDOW, GROUP_SIZE = 128, 512, 64


def quantize(work: Path, tool: str, scheme: str, model: Path, text: Path, output: Path) -> None:
    """Each environment sees this one's packages too, so that torch is installed once."""
    folder = work / f"{tool}-environment"
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        (next(folder.glob("lib/*/site-packages")) / "shared.pth").write_text(sysconfig.get_path("platlib"))
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", PACKAGES[tool]], check=True)
    subprocess.run([python, "-P", __file__, tool, scheme, model, text, output], check=True)


def _windows(model: str, text: str) -> list[list[int]]:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(model)(Path(text).read_text(encoding="utf-8"))["input_ids"]
    return [ids[start : start + WINDOW] for start in range(0, WINDOWS * WINDOW, WINDOW)]


def _auto_round(scheme: str, model: str, windows: list[list[int]], output: str) -> None:
    """With its default of 200 steps."""
    import torch
    from auto_round import AutoRound

    data = [torch.tensor([window]) for window in windows]
    rounder = AutoRound(model, scheme=scheme, group_size=GROUP_SIZE, dataset=data, nsamples=WINDOWS, seqlen=WINDOW)
    rounder.quantize_and_save(f"{output}-saved", format="auto_gptq")
    next(Path(f"{output}-saved").rglob("config.json")).parent.rename(output)


def _llm_compressor(scheme: str, model: str, windows: list[list[int]], output: str) -> None:
    """GPTQ, with SmoothQuant for W8A8 and searched scales for W4A16. Its FP8 takes no data."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from llmcompressor.modifiers.smoothquant import SmoothQuantModifier

    layers = {"targets": "Linear", "ignore": ["lm_head"]}
    if scheme == "FP8":
        oneshot(model=model, recipe=QuantizationModifier(scheme="FP8_DYNAMIC", **layers), output_dir=output)
        return
    weights = {"num_bits": 4, "strategy": "group", "group_size": GROUP_SIZE, "observer": "mse"}
    if scheme == "W8A8":
        recipe = [SmoothQuantModifier(), GPTQModifier(scheme=scheme, **layers)]
    else:
        recipe = [GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])]
    data = Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * WINDOW] * WINDOWS})
    sizes = {"max_seq_length": WINDOW, "num_calibration_samples": WINDOWS}
    oneshot(model=model, dataset=data, recipe=recipe, output_dir=output, **sizes)


if __name__ == "__main__":
    tool_name, scheme_name, model_folder, text_file, output_folder = sys.argv[1:]
    run = _auto_round if tool_name == "AutoRound" else _llm_compressor
    run(scheme_name, model_folder, _windows(model_folder, text_file), output_folder)
