import json

import numpy as np
import pytest

import quantkit
from quantkit.data import DataOptions, load_tokenizer
from quantkit.data.preprocess.tool_calls import ToolCall, are_same, are_valid, calls_in_text
from quantkit.data.tasks.options import TaskOptions
from quantkit.evaluation.language_runners import NO_TOKEN, GenerationRunner
from quantkit.evaluation.memory import MemoryPlan
from quantkit.evaluation.tasks import task_for
from quantkit.evaluation.tasks.answers import answer_statistics
from quantkit.evaluation.tasks.scoring import EXACT_MATCH, WORD_F1
from support.reports import HOSTILE, valid
from support.task_data import model_pair, words, write_rows

PROMPTS = [f"{words(n)} {n}" for n in range(20)]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"required": ["port"]}}}]
CALL = ToolCall("tide", {"port": "Oban", "days": 2})
ARGUMENTS = json.dumps(CALL.arguments)
SHORT = {"task": "generation", "max_new_tokens": 6}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return model_pair(tmp_path_factory.mktemp("models"), "llama")


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_batches_answer_as_single_prompts_do(tmp_path, kind):
    models = model_pair(tmp_path, kind)
    before, after = (
        [quantkit.run(each, text, max_new_tokens=6)["text"].strip() for text in PROMPTS] for each in models
    )
    rows = [{"prompt": text, "reference": answer or "-"} for text, answer in zip(PROMPTS, before, strict=True)]
    report = valid(quantkit.evaluate(models[1], data=write_rows(tmp_path / "x.jsonl", rows), **SHORT).to_dict())
    assert report["metrics"]["answer_agreement"]["value"] == pytest.approx(np.mean(np.equal(before, after))) != 1
    assert report["float"]["exact_match"] == pytest.approx(np.mean(np.not_equal(before, "")))
    assert report["quantized"]["exact_match"] < report["float"]["exact_match"]
    for entry in report["changed"]:
        at, shared = PROMPTS.index(entry["input"]), entry["shared_characters"]
        assert (entry["float"], entry["quantized"]) == (before[at], after[at])
        assert before[at][:shared] == after[at][:shared] and before[at][: shared + 1] != after[at][: shared + 1]


def test_references_that_look_like_lists(models, tmp_path):
    def references(**row):
        task = task_for(quantkit.load(models[0]).network.traits, models[0], TaskOptions("generation"))
        return next(
            iter(task.samples(DataOptions(write_rows(tmp_path / "x.csv", [{"prompt": "a b"} | row]))))
        ).references

    assert references(answer='["a", "b"]') == ('["a", "b"]',)
    assert references(answers='["a", "b"]') == references(answer=np.array(["a", "b"], object)) == ("a", "b")
    assert references(answer={"text": np.array(["it's 1 2", "b"], object), "start": np.array([0, 4], "i4")}) == (
        "it's 1 2",
        "b",
    )


def test_an_answer_ends_at_a_stop_text(models, tmp_path):
    whole = quantkit.run(models[0], PROMPTS[0], max_new_tokens=30)["text"]
    stop = next(mark for mark in whole[5:] if mark.isascii() and mark.isalpha() and whole.index(mark) >= 5)
    data = write_rows(tmp_path / "x.jsonl", [{"prompt": PROMPTS[0], "answer": whole.partition(stop)[0]}])
    assert quantkit.evaluate(models[1], task="generation", data=data, stop=stop).original["exact_match"] == 1


def test_a_streamed_model_and_one_with_no_cache_give_the_same_figures(models, tmp_path, monkeypatch):
    rows = [{"question": text, "choices": ["a b", "c"], "label": 0} for text in PROMPTS[:6]]

    def figures():
        options = {"data": write_rows(tmp_path / "x.jsonl", rows), "cache": False}
        tasks = {"shared_prefix": SHORT, "kl": {"task": "multiple-choice"}}
        return [quantkit.evaluate(models[1], **options, **task).metrics[name].value for name, task in tasks.items()]

    expected = pytest.approx(figures(), rel=0.05)
    monkeypatch.setattr("quantkit.workflows.evaluate.plan_memory", lambda *_: MemoryPlan(True, 99))
    assert figures() == expected
    monkeypatch.setattr("quantkit.evaluation.language_runners.NetworkRunner", type(None))  # as for an ONNX file
    assert figures() == expected


@pytest.mark.parametrize(
    ("answer", "references", "pattern", "exact", "f1"),
    [
        ("So 9 * 2 = $1,800.00.", ["9 * 200 = 1800\n#### 1800"], None, True, 1),
        ("It is 18 or -18", ["#### 18"], None, False, 0),
        ("no number", ["#### 18"], None, False, 0),
        ("3.5", ["35"], None, False, 0),
        ("about .5", ["#### 5"], None, False, 0),
        ("The answer is 18. Or 2", ["So 9 + 9\n#### 18"], r"answer is (\d+)", True, 1),
        (" the  Old boat.", ["a ship", "The old boat"], None, True, 1),
        ("an old red boat", ["the old boat"], None, False, 0.8),
        ("Answer: (B). Answer: (C)", ["C"], r"Answer: \((\w)\)", True, 1),
    ],
)
def test_answers_are_compared_with_references(answer, references, pattern, exact, f1):
    found = answer_statistics(answer, references, pattern)
    assert (found[EXACT_MATCH][0], found[WORD_F1][0]) == (exact, pytest.approx(f1))


@pytest.mark.parametrize(
    "text",
    [
        f'Sure {{. <tool_call>\n{{"name": "tide", "arguments": {ARGUMENTS}}}\n</tool_call>',
        f'<think>{{"name": "no"}}</think><|python_tag|>{{"name": "tide", "parameters": {ARGUMENTS}}}',
        f'[TOOL_CALLS][{{"name": "tide", "arguments": {json.dumps(ARGUMENTS)}}}]',
        f"[TOOL_CALLS]tide[ARGS]{ARGUMENTS}",
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        "<function=tide>\n<parameter=port>\nOban\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>",
    ],
)
def test_each_form_of_tool_call_is_found(text):
    assert calls_in_text(text) == [CALL]


def test_tool_calls_are_judged():
    other = ToolCall("tide", {"port": "Hull"})
    assert calls_in_text('{"name": "tide", "arguments": {"port": }') == []
    assert are_same([CALL, other], [other, CALL]) and not are_same([CALL, CALL], [CALL, other])
    assert [are_valid(each, TOOLS) for each in ([CALL], [], [ToolCall("tide", {})], [CALL._replace(name="x")])] == [
        True,
        False,
        False,
        False,
    ]


def test_conversations_with_tools_are_scored_and_shown(models, tmp_path, monkeypatch):
    good = f'{{"name": "tide", "arguments": {ARGUMENTS}}}'
    written = iter([[good, good, "Hello"], [good.replace("Oban", "Hull"), good[:-2] + HOSTILE[0], "Hello"]])

    def answers(self, ops, batch, advance):
        rows = [load_tokenizer(models[0]).encode(text, False) for text in next(written)]
        return np.array([row + [NO_TOKEN] * (200 - len(row)) for row in rows])

    monkeypatch.setattr(GenerationRunner, "_answers", answers)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": ARGUMENTS}}]}
    replies = [call, call, {"role": "assistant", "content": "Hello"}]
    rows = [
        {"messages": [{"role": "user", "content": PROMPTS[n]}, each], "tools": TOOLS} for n, each in enumerate(replies)
    ]
    data, page = write_rows(tmp_path / "x.jsonl", rows), tmp_path / "r.html"
    report = quantkit.evaluate(models[1], task="generation", data=data, report=page, cache=False)
    assert [report.original[name] for name in ("tool_call_match", "tool_call_valid", "exact_match")] == [1, 1, 1]
    assert [report.quantized[name] for name in ("tool_call_match", "tool_call_valid")] == pytest.approx([1 / 3, 1 / 2])
    assert "<mark>Hull" in page.read_text(encoding="utf-8") and HOSTILE[0] not in page.read_text(encoding="utf-8")


def test_run_takes_a_system_prompt_a_conversation_and_tools(cli, models, tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    (tmp_path / "m.json").write_text(json.dumps({"messages": turns, "tools": TOOLS}))
    command = ("run", models[0], "--max-new-tokens", 5, "--json")
    found = cli(*command, "--messages", "m.json", "--system", "Be brief", "--prompt", "Tide?").json
    plain = f"{json.dumps(TOOLS[0])}\nsystem: Be brief\nuser: Hi\nassistant: Yes?\nuser: Tide?\nassistant:\n"
    assert found["prompt_tokens"] == len(load_tokenizer(models[0]).encode(plain, False)) and found["tool_calls"] == []
    assert cli(*command, "--messages", "m.json").refused("does not end with a message to answer")
