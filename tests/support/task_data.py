"""Seeded, model-written rows for each task, and tiny models to score on them."""

import csv
import json

import numpy as np

import quantkit
from support.tiny import write_model

WORDS = ("the", "river", "was", "cold", "and", "we", "walked", "home", "after", "dark", "a", "small", "boat", "light")
TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tool_calls or '' }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def words(seed, count=None):
    random = np.random.default_rng(seed)
    return " ".join(random.choice(WORDS, count or random.integers(1, 7)))


def write_rows(path, rows):
    """As JSON Lines, or as CSV with lists as Python prints them, which is what pandas writes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return path


def model_pair(folder, kind, bits=4, **config):
    """The float model and a quantized one."""
    original = write_model(kind, folder / "float", **config)
    (original / "chat_template.jinja").write_text(TEMPLATE)
    return original, quantkit.quantize(original, folder / "small", bits=bits)


def questions(count=40, choices=4):
    return [
        {
            "question": f"{words(n)} {n}?",
            "choices": [words([n, c]) + "." * c for c in range(choices)],
            "answer": n % choices,
        }
        for n in range(count)
    ]


def write_beir(folder, queries=30, documents=50):
    """Each query quotes its most relevant document. Returns the queries, the documents and the judgements, by id."""
    corpus = {f"d{n}": (words([n, 1], 2), f"{words(n, 12)} {n}") for n in range(documents)}
    asked = {f"q{n}": " ".join(corpus[f"d{n}"][1].split()[3:]) for n in range(queries)}
    qrels = {f"q{n}": {f"d{n}": 2, f"d{(n + 7) % documents}": 1, f"d{(n + 9) % documents}": 0} for n in range(queries)}
    write_rows(
        folder / "corpus.jsonl", [{"_id": n, "title": title, "text": text} for n, (title, text) in corpus.items()]
    )
    write_rows(folder / "queries.jsonl", [{"_id": name, "text": text} for name, text in asked.items()])
    rows = [{"query-id": q, "corpus-id": d, "score": gain} for q, gains in qrels.items() for d, gain in gains.items()]
    write_rows(folder / "qrels" / "test.tsv", rows)
    return asked, {name: " ".join(parts) for name, parts in corpus.items()}, qrels


def tagged(count=60):
    tags = ("O", "O", "B-PER", "I-PER", "B-LOC", "I-LOC")
    sentences = [f"{words(n, 6)} riverboat".split() for n in range(count)]
    return [
        {"tokens": each, "ner_tags": np.random.default_rng(n).choice(tags, len(each)).tolist()}
        for n, each in enumerate(sentences)
    ]
