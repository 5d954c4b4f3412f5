"""A public mixture of experts' prompt and decoding, beside llama.cpp's Q8_0."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness import Setup, Table, figure, interleave, times
from benchmarks.language import PROMPT
from benchmarks.language_model import LanguageModel, decode_trial, prompt_trial
from benchmarks.llama_cpp import LlamaCpp

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEW = 64


def tables(setup: Setup) -> Iterator[Table]:
    lm, llama = LanguageModel.of(replace(setup, model=MODEL)), LlamaCpp.of(setup)
    file, models = (
        llama.file(lm.folder, lm.kept, "Q8_0"),
        {form: lm.load(form, setup.threads) for form in ("plain", "fast")},
    )
    prompts = {"peer": llama.trial(file, PROMPT, 0)} | {form: prompt_trial(m, PROMPT) for form, m in models.items()}
    decodes = {"peer": llama.trial(file, 0, NEW)} | {form: decode_trial(m, NEW) for form, m in models.items()}
    parts = [(tokens, interleave(trials, setup.repeats)) for tokens, trials in ((PROMPT, prompts), (NEW, decodes))]
    table = Table(("tokens/s", f"prompt of {PROMPT}", "Q8_0", "ratio", f"decode of {NEW}", "Q8_0", "ratio"))
    for form in models:
        cells = (
            (figure(n / taken[form]), figure(n / taken["peer"]), times(taken["peer"] / taken[form]))
            for n, taken in parts
        )
        table.rows.append((form, *(cell for each in cells for cell in each)))
    yield table
