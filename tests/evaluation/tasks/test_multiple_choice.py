import numpy as np
import pytest

import quantkit
from quantkit import InputError
from quantkit.backends import get_backend
from quantkit.data import DataOptions, collate, load_tokenizer
from quantkit.data.tasks.options import TaskOptions
from quantkit.evaluation.language_runners import CONTEXT_LENGTHS, LikelihoodRunner
from quantkit.evaluation.runners import NetworkRunner
from quantkit.evaluation.tasks import task_for
from support.backends import backend_named, device_params
from support.reports import valid
from support.task_data import model_pair, questions, write_rows
from support.tiny import write_model

ROWS = questions()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return model_pair(tmp_path_factory.mktemp("models"), "llama")


def log_likelihood(model, context, ending):
    logits = model(input_ids=np.array([[*context, *ending]]))[0, len(context) - 1 : -1].astype(float)
    return (logits[np.arange(len(ending)), ending] - np.logaddexp.reduce(logits, axis=1)).sum()


def read(models, file, window=None, **options):
    """Each question's context and choices as text, and its answer."""
    task = task_for(quantkit.load(models[0]).network.traits, models[0], TaskOptions("multiple-choice", **options))
    decode = load_tokenizer(models[0]).decode
    return [
        (
            decode(each.inputs["input_ids"][: each.shared]),
            [decode(i["input_ids"][each.shared :]) for i in each.all_inputs],
            each.label,
        )
        for each in task.samples(DataOptions(file, window=window))
    ]


@pytest.mark.parametrize("backend", ["auto", *device_params()[1:]])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "gemma4_text", "gpt_oss", "qwen3_5_text"])
@pytest.mark.parametrize("streamed", [False, True])
def test_sharing_a_context_gives_what_whole_texts_do(tmp_path, kind, streamed, backend):
    model, random = quantkit.load(write_model(kind, tmp_path / "model")), np.random.default_rng(0)
    contexts = [random.integers(3, 200, size) for size in (21, 1, 9)]
    pairs = [
        (c, random.integers(3, 200, n))
        for c, sizes in zip(contexts, [(5, 1, 14), (1, 1), (2, 7)], strict=True)
        for n in sizes
    ]
    batch = collate([{"input_ids": np.append(*pair)} for pair in pairs]) | {
        CONTEXT_LENGTHS: np.array([len(c) for c, _ in pairs])
    }
    runner = LikelihoodRunner(NetworkRunner(model.network, streamed), model.network.traits)
    ((found,),) = runner.outputs(get_backend() if backend == "auto" else backend_named(backend), [batch], float)
    np.testing.assert_allclose(found[:, 0], [log_likelihood(model, *pair) for pair in pairs], atol=2e-3)


def test_the_figures_match_a_direct_computation(models, tmp_path):
    data, encode = write_rows(tmp_path / "x.jsonl", ROWS), load_tokenizer(models[0]).encode
    report = valid(quantkit.evaluate(models[1], task="multiple-choice", data=data).to_dict())
    right = []
    for model, side in zip(map(quantkit.load, models), ("float", "quantized"), strict=True):
        plain, normalized = [], []
        for row in ROWS:
            context = encode(prompt := f"Question: {row['question']}\nAnswer:")
            scores = [log_likelihood(model, context, encode(f"{prompt} {c}")[len(context) :]) for c in row["choices"]]
            plain.append(np.argmax(scores) == row["answer"])
            normalized.append(np.argmax(np.divide(scores, [len(c) for c in row["choices"]])) == row["answer"])
        assert [report[side][name] for name in ("accuracy", "accuracy_norm")] == pytest.approx(
            [np.mean(plain), np.mean(normalized)]
        )
        right.append(np.array(normalized))
    assert report["metrics"]["accuracy_norm_flips"]["value"] == pytest.approx(np.mean(right[0] != right[1])) != 0
    assert all(len(entry["candidates"]) >= 3 for entry in report["changed"])


LAYOUTS = {
    "arc": lambda q, c, a: {"question": q, "choices": {"text": c, "label": list("1234")}, "answerKey": str(a + 1)},
    "arc's own": lambda q, c, a: {
        "question": {"stem": q, "choices": [{"text": t, "label": m} for t, m in zip(c, "ABCD", strict=True)]},
        "answerKey": "ABCD"[a],
    },
    "piqa": lambda q, c, a: {"goal": q, **{f"sol{n}": text for n, text in enumerate(c, 1)}, "label": a},
    "from one": lambda q, c, a: {"Question": q, "options": c, "correct": a + 1},
    "by text": lambda q, c, a: {"question": q, "options": dict(zip("ABCD", c, strict=True)), "answer": c[a]},
    "by letter": lambda q, c, a: {"question": q, "choices": c, "answer": f"({'abcd'[a]})"},
}


@pytest.mark.parametrize(
    ("name", "suffix"), [(n, s) for n in LAYOUTS for s in (".jsonl", ".csv") if "own" not in n or s != ".csv"]
)
def test_each_layout_reads_alike(models, tmp_path, name, suffix):
    file = write_rows(tmp_path / f"x{suffix}", [LAYOUTS[name](*row.values()) for row in ROWS])
    assert read(models, file) == [
        (f"Question: {row['question']}\nAnswer:", [f" {each}" for each in row["choices"]], row["answer"])
        for row in ROWS
    ]


def test_spaces_around_a_spreadsheet_s_cells_are_dropped(models, tmp_path):
    (tmp_path / "x.csv").write_text("question, A, B, answer\nWhy? , x, y z , B\n")
    assert read(models, tmp_path / "x.csv") == [("Why?\nA. x\nB. y z\nAnswer:", [" A", " B"], 1)]


def test_shots_name_their_answers_as_the_data_does(models, tmp_path):
    rows = [{"question": "Q", **{f"choice{n}": f"c{n}" for n in range(1, 11)}, "answer": answer} for answer in (1, 10)]
    data, shots = write_rows(tmp_path / "x.jsonl", rows), write_rows(tmp_path / "shots.jsonl", rows[:1])
    context, choices, answer = read(models, data, shots=1, shots_data=shots)[1]
    assert context.startswith("Question: Q\nAnswer: c1\n") and choices[answer] == " c10"
    with pytest.warns(quantkit.QuantkitWarning, match="read as numbers from 0, and could be numbers from 1"):
        read(models, shots)
    truth = write_rows(tmp_path / "y.jsonl", [{"question": "Q", "choices": ["Yes", "No"], "answer": True}])
    assert read(models, truth)[0][2] == 0


def test_prompts(models, tmp_path):
    rows = [{"question": q, "choices": ["x", "y z"], "answer": a} for q, a in (("One?", 1), ("Two?", 0))]
    file, mmlu = (
        write_rows(tmp_path / f"{n}.jsonl", [row | more for row in rows])
        for n, more in enumerate([{}, {"subject": "old_art"}])
    )
    about = "The following are multiple choice questions (with answers) about old art.\n\n"
    assert read(models, mmlu, shots=1) == [
        (f"{about}One?\nA. x\nB. y z\nAnswer: B\n\nTwo?\nA. x\nB. y z\nAnswer:", [" A", " B"], 0)
    ]
    assert read(models, file, template="{x: 1} {{question}}\\nSo", shots=1, shots_data=file, system="Hi")[0][0] == (
        "Hi\n\n{x: 1} One?\nSo y z\n\n{x: 1} One?\nSo"
    )
    assert read(models, file, template="{question}", shots=1, chat=True) == [
        ("user: One?\nassistant: y z\nuser: Two?\nassistant:", ["\nx", "\ny z"], 0)
    ]
    with pytest.warns(quantkit.QuantkitWarning, match="cut 2 of 2 questions to 12 tokens"):
        assert read(models, file, window=12)[0][0].endswith("swer:")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"answer": 4}, {}, "line 8: the answer 4 is none of its 4 choices"),
        ({"choices": ["one"]}, {}, "line 8: the choices must be a list of two or more"),
        ({"choices": ["one", " "]}, {}, "line 8: a choice must be text"),
        ({"question": None}, {}, "line 8: the question must be text"),
        ({"answer": None}, {"shots": 9}, "line 8: a shot needs its answer"),
        ({}, {"shots": 41}, "has 40 rows, and --shots asks for 41"),
        ({}, {"template": "{questoin}"}, "no column 'questoin'. Did you mean 'question'"),
        ({}, {"template": "Answer:"}, "names no column"),
        (
            {},
            {"stop": "x"},
            "--stop does not apply to --task multiple-choice with this model. It is for --task generation",
        ),
    ],
)
def test_bad_data_is_refused_by_its_row(models, tmp_path, change, options, message):
    with pytest.raises(InputError, match=message):
        read(models, write_rows(tmp_path / "x.jsonl", [*ROWS[:7], ROWS[7] | change, *ROWS[8:]]), **options)
