"""The readers of questions, prompts, judgements, spans and tags, and the parser of a model's tool calls."""

from __future__ import annotations

import json
from pathlib import Path

import quantkit
from fuzzing import mutations
from fuzzing.target import Target, written
from quantkit.data.preprocess.tool_calls import are_valid, calls_in_text
from support import tiny

_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"required": ["a"]}}}]
_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
_CHOICES = {"text": ["no", "so"], "label": ["A", "B"]}
_SPANS = {"text": ["Ann"], "answer_start": [0]}
_SQUAD = {"context": "Ann is here", "qas": [{"question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}]}]}


def _lines(*rows: object) -> str:
    return "".join(f"{json.dumps(row)}\n" for row in rows)


# By task: the kind of model, and the files. Those in a folder make up one data set.
_DATA = {
    "multiple-choice": ("qwen2", {
        "a.jsonl": 2 * _lines({"question": "Is it?", "choices": _CHOICES, "answerKey": "B"}),
        "b.jsonl": 2 * _lines({"goal": "To go", "sol1": "run", "sol2": "sit", "label": 0}),
        "c.csv": "question,subject,A,B,C,D,answer\nIs it?,art,a,b,c,d,C\nIs he?,art,e,f,g,h,A\n",
    }),
    "generation": ("qwen2", {
        "a.jsonl": _lines({"question": "Two?", "answer": "So #### 2"}, {"question": "One?", "answer": ["1", "one"]}),
        "b.jsonl": _lines({"messages": [{"role": "user", "content": "Go"}, _CALL], "tools": _TOOLS}),
    }),
    "retrieval": ("bert-embeddings", {
        "a.jsonl": _lines({"query": "a", "positive": ["b"], "negative": ["c", "d"]}, {"query": "e", "positive": "f"}),
        "b.csv": "query,passage,score\na,b,1\na,c,0\nd,e,2\n",
        "beir/corpus.jsonl": _lines({"_id": "1", "title": "a", "text": "b"}, {"_id": 2, "text": "c"}),
        "beir/queries.jsonl": _lines({"_id": "q", "text": "b"}),
        "beir/qrels/test.tsv": "query-id\tcorpus-id\tscore\nq\t1\t1\nq\t2\t0\n",
    }),
    "question-answering": ("distilbert-answers", {
        "a.jsonl": 2 * _lines({"question": "Who?", "context": "Ann is here", "answers": _SPANS}),
        "b.json": json.dumps({"data": [{"paragraphs": [_SQUAD]}]}),
    }),
    "token-classification": ("bert-tagger", {
        "a.jsonl": 2 * _lines({"tokens": ["Ann", "is"], "ner_tags": [1, 0]}),
    }),
}  # fmt: skip


def task_data(folder: Path) -> Target:
    seeds = {}
    for task, (kind, files) in _DATA.items():
        model = tiny.write_model(kind, folder / task / "float")
        (model / "chat_template.jinja").write_text("{{ tools | tojson }}{{ messages | tojson }}", encoding="utf-8")
        quantkit.quantize(model, folder / task / "int8", threads=1)
        (folder / task / "beir" / "qrels").mkdir(parents=True)
        seeds |= written(folder / task, files)
    for path, data in seeds.items():
        path.write_bytes(data)

    def run(path: Path) -> None:
        task, name, *_ = path.relative_to(folder).parts
        options = {"max_new_tokens": 2} if task == "generation" else {}
        quantkit.evaluate(
            folder / task / "int8", task=task, data=folder / task / name, limit=4, threads=1, cache=False, **options
        )

    return Target(seeds, run)


def tool_calls(folder: Path) -> Target:
    """An answer is never refused, whatever a model writes."""
    answers = {
        "a": '<tool_call>\n{"name": "f", "arguments": {"a": [1, {"b": null}]}}\n</tool_call>',
        "b": '[TOOL_CALLS]f[ARGS]{"a": 1}',
        "c": "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>",
        "d": 'to=functions.f <|constrain|>json<|message|>{"a": 1}',
    }

    def run(path: Path) -> None:
        are_valid(calls_in_text(path.read_bytes().decode(errors="replace")), _TOOLS)

    return Target(written(folder, answers), run, mutations.of_bytes)
