"""Hold each task's float score on public models to the tool that defines it, and check how time grows with the rows.

    python scripts/check_tasks.py DATA [CHECK ...]

DATA holds arc_easy/test.jsonl, piqa/validation.jsonl, gsm8k/test.jsonl, xquad/validation.jsonl, scifact/ in BEIR's
layout, and wikitext2/test.txt. It needs the `peers` extra, and idle cores for the times.
"""

from __future__ import annotations

import argparse
import csv
import json
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from checks.harness import Finding, run, seeded_llama

import quantkit

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS, PROMPTS, NEW_TOKENS = 200, 20, 64
NEAR_TIE = 1e-3  # between the two best logits
# By data file: the harness's own prompt, choices and answer for that benchmark.
HARNESS_TASKS = {
    "arc_easy/test.jsonl": ("question", "{{choices.text}}", "{{choices.label.index(answerKey)}}"),
    "piqa/validation.jsonl": ("goal", "{{[sol1, sol2]}}", "label"),
}


def read_rows(file: Path, count: int | None = None) -> list[dict[str, Any]]:
    with file.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in islice(lines, count)]


def write_rows(file: Path, rows: list[dict[str, Any]]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def float_scores(model: str, scratch: Path, **options: Any) -> dict[str, float]:
    return quantkit.evaluate(quantkit.quantize(model, scratch / "small", force=True), cache=False, **options).original


def near(what: str, ours: float, theirs: float, margin: float) -> Finding:
    return Finding(what, f"{ours:.4f} beside {theirs:.4f}", abs(ours - theirs) <= margin + 1e-9)


def multiple_choice(data: Path, scratch: Path) -> Iterator[Finding]:
    """Our time is the whole command's, for both models. The harness's leaves out its imports."""
    import lm_eval

    import quantkit.lm_eval

    small = quantkit.quantize(LANGUAGE_MODEL, scratch / "small")
    for name, (column, choices, answer) in HARNESS_TASKS.items():
        task = {"task": "quiz", "output_type": "multiple_choice", "dataset_path": "json", "test_split": "test"}
        task |= {
            "doc_to_text": f"Question: {{{{{column}}}}}\nAnswer:",
            "doc_to_choice": choices,
            "doc_to_target": answer,
        }
        files = {"dataset_kwargs": {"data_files": {"test": str(data / name)}, "cache_dir": str(scratch)}}
        found, seconds = {}, {}
        for backend, more in (("hf", {"dtype": "float32"}), ("quantkit", {})):
            start, arguments = time.perf_counter(), {"pretrained": LANGUAGE_MODEL} | more
            options = {"limit": QUESTIONS, "device": "cpu", "batch_size": 16, "bootstrap_iters": 0}
            found[backend] = lm_eval.simple_evaluate(backend, arguments, [task | files], **options)["results"]["quiz"]
            seconds[backend] = time.perf_counter() - start
        flags = ("--task", "multiple-choice", "--data", data / name, "--limit", QUESTIONS, "--no-cache", "--json")
        ours = json.loads((ran := run("eval", small, *flags)).out)["float"]
        for own, key in (("accuracy", "acc,none"), ("accuracy_norm", "acc_norm,none")):
            yield near(f"{name}, {own}", ours[own], found["hf"][key], 1 / QUESTIONS)
            yield near(f"{name}, {own} by our back end", found["quantkit"][key], found["hf"][key], 1 / QUESTIONS)
        times = f"{ran.seconds:.0f} s beside {seconds['hf']:.0f} s; our back end {seconds['quantkit']:.0f} s"
        yield Finding(f"{name}, time", times, ran.seconds <= seconds["hf"] / 2)


def generation(data: Path, scratch: Path) -> Iterator[Finding]:
    rows, ours = read_rows(data / "gsm8k/test.jsonl", PROMPTS), {}

    def keep(outputs: list[str], labels: list[str]) -> list[int]:
        ours.update(dict(zip(labels, outputs, strict=True)) | ours)  # The float model's come first.
        return [0] * len(outputs)

    options = {"limit": PROMPTS, "chat": True, "max_new_tokens": NEW_TOKENS, "metric": keep}
    float_scores(LANGUAGE_MODEL, scratch, task="generation", data=data / "gsm8k/test.jsonl", **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL, padding_side="left")
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    written = model.generate(**inputs, max_new_tokens=NEW_TOKENS, output_logits=True, return_dict_in_generate=True)
    texts = tokenizer.batch_decode(written.sequences[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    is_tied = -torch.stack(written.logits).topk(2).values.diff().amax(dim=(0, 2)) < NEAR_TIE
    same = np.array([ours[row["answer"]] == text.strip() for row, text in zip(rows, texts, strict=True)])
    yield Finding("GSM8K, greedy answers", f"{same.sum()} of {PROMPTS} are transformers'", all(same | is_tied.numpy()))


def retrieval(data: Path, scratch: Path) -> Iterator[Finding]:
    import pytrec_eval
    from sentence_transformers import SentenceTransformer

    model, folder, qrels = "intfloat/e5-small-v2", data / "scifact", {}
    ours = float_scores(
        model, scratch, task="retrieval", data=folder, query_prefix="query: ", document_prefix="passage: "
    )
    with (folder / "qrels/test.tsv").open(encoding="utf-8") as lines:
        for query, document, gain in islice(csv.reader(lines, delimiter="\t"), 1, None):
            qrels.setdefault(query, {})[document] = int(gain)
    queries, corpus = (read_rows(folder / f"{name}.jsonl") for name in ("queries", "corpus"))
    encoder = SentenceTransformer(model, device="cpu")
    asked = encoder.encode([f"query: {row['text']}" for row in queries])
    index = encoder.encode([f"passage: {row['title']} {row['text']}" for row in corpus], batch_size=4)
    names, rows = [row["_id"] for row in corpus], encoder.similarity(asked, index).tolist()
    found = {query["_id"]: dict(zip(names, row, strict=True)) for query, row in zip(queries, rows, strict=True)}
    scores = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.10"}).evaluate(found).values()
    for own, key in (("ndcg", "ndcg_cut_10"), ("recall", "recall_10")):
        yield near(f"SciFact, {own}", ours[own], np.mean([each[key] for each in scores]), 0.002)


@torch.no_grad()
def question_answering(data: Path, scratch: Path) -> Iterator[Finding]:
    """Every fourth question, answered with the tokenizer's own windows and offsets."""
    from torchmetrics.functional.text import squad

    name, rows, answers = (
        "distilbert/distilbert-base-cased-distilled-squad",
        read_rows(data / "xquad/validation.jsonl")[::4],
        [],
    )
    ours = float_scores(name, scratch, data=write_rows(scratch / "rows.jsonl", rows))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    windows = {"truncation": "only_second", "stride": 128, "return_overflowing_tokens": True}
    for row in rows:
        inputs, spans = tokenizer(row["question"], row["context"], return_offsets_mapping=True, **windows), []
        for window, ids in enumerate(inputs["input_ids"]):
            output, offsets = model(torch.tensor([ids])), inputs["offset_mapping"][window]
            starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
            context = [at for at, part in enumerate(inputs.sequence_ids(window)) if part == 1]
            pairs = ((a, b) for a in context for b in range(a, min(a + 30, context[-1] + 1)))
            spans += [(starts[a] + ends[b], offsets[a][0], offsets[b][1]) for a, b in pairs]
        answers.append({"id": row["id"], "prediction_text": row["context"][slice(*max(spans)[1:])]})
    for own, theirs in squad(answers, rows).items():
        yield near(f"XQuAD, {own}", ours[own], float(theirs) / 100, 0.002)


@torch.no_grad()
def entities(data: Path, scratch: Path) -> Iterator[Finding]:
    """The tags are a rule's, which takes capitalized words for people. They need only be the same for both tools."""
    from seqeval.metrics import f1_score

    name, text = "dslim/bert-base-NER", (data / "wikitext2/test.txt").read_text(encoding="utf-8")
    sentences = [each.split() for each in re.split(r" \. |\n", text) if 5 < len(each.split()) < 40][:150]
    tags = [["I-PER" if at and word.istitle() else "O" for at, word in enumerate(each)] for each in sentences]
    lines = ("".join(map("{} {}\n".format, *pair)) for pair in zip(sentences, tags, strict=True))
    (file := scratch / "rows.conll").write_text("\n".join(lines), encoding="utf-8")
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(name), []
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    for words in sentences:
        inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        classes = model(**inputs).logits[0].argmax(1).tolist()
        found.append([model.config.id2label[classes[inputs.word_ids().index(at)]] for at in range(len(words))])
    yield near("entity F1", float_scores(name, scratch, data=file)["f1"], f1_score(tags, found), 0.002)


def scale(data: Path, scratch: Path) -> Iterator[Finding]:
    small, rows = (
        quantkit.quantize(seeded_llama(scratch / "float", 128, 2), scratch / "small"),
        read_rows(data / "piqa/validation.jsonl"),
    )
    file = write_rows(
        scratch / "rows.jsonl",
        [row | {"goal": f"{n}. {row['goal']}", "prompt": row["goal"]} for n in range(3) for row in rows],
    )
    for flags in (("multiple-choice",), ("generation", "--max-new-tokens", 8)):
        less, more = (
            run("eval", small, "--data", file, "--no-cache", "--limit", n, "--task", *flags) for n in (300, 3000)
        )
        slower, larger = more.seconds / less.seconds, more.peak_bytes / less.peak_bytes
        growth = f"{slower:.1f} times the time, {larger:.2f} times the memory"
        yield Finding(f"{flags[0]}, ten times the rows", growth, slower <= 11 and larger <= 1.25)


CHECKS: dict[str, Callable[[Path, Path], Iterator[Finding]]] = {
    check.__name__: check for check in (multiple_choice, generation, retrieval, question_answering, entities, scale)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    arguments, held = parser.parse_args(), True
    warnings.simplefilter("ignore", quantkit.QuantkitWarning)
    for name in arguments.checks or CHECKS:
        with tempfile.TemporaryDirectory() as scratch:
            for finding in CHECKS[name](arguments.data, Path(scratch)):
                print("ok  " if finding.held else "MISS", f"{finding.what}: {finding.measured}", flush=True)
                held &= finding.held
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
