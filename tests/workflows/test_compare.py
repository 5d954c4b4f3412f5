"""`compare`, and the tasks in jobs and searches."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import quantkit
from quantkit.evaluation.runners import NetworkRunner
from quantkit.workflows.job_runs import JobRunner
from support import trained_tokenizers as trained
from support.reports import HOSTILE, valid
from support.task_data import model_pair, questions, words, write_beir, write_rows
from support.tiny import write_model

DATA = (
    "--data",
    "text.txt",
    "--task",
    "causal-lm",
    "--data",
    "quiz.jsonl",
    "--task",
    "multiple-choice",
    "--window",
    64,
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    original = write_model("llama", folder / "float", vocab_size=trained.SIZE)
    trained.write_byte_level(original, "llama-bpe")
    files = [
        quantkit.quantize(original, folder / f"{name}.gguf", scheme=name, preset="plain") for name in ("Q8_0", "Q4_0")
    ]
    twin = folder / f"{HOSTILE[1]}.gguf"
    twin.write_bytes(files[0].read_bytes())
    return [*files, twin, quantkit.quantize(original, folder / "int3", bits=3)]


@pytest.fixture(autouse=True)
def data(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(f"{words(n)} {n}." for n in range(80)))
    write_rows(tmp_path / "quiz.jsonl", questions(30))


def test_each_figure_is_eval_s_and_the_float_model_runs_once(cli, models, monkeypatch):
    outputs, runs = NetworkRunner.outputs, []

    def counting(self, ops, batches, advance):
        runs.append(self.network.head.source.scheme is None)
        return outputs(self, ops, batches, advance)

    monkeypatch.setattr(NetworkRunner, "outputs", counting)
    document = valid(cli("compare", *models, *DATA, "--json").json)
    assert sum(runs) * (len(models) + 1) == len(runs)
    for data_set, flags in zip(document["data_sets"], (DATA[:4], DATA[4:8]), strict=True):
        for model, report in zip(models, data_set["reports"], strict=True):
            assert report["metrics"] == cli("eval", model, *flags, *DATA[8:], "--json").json["metrics"]
        real = {
            (each["better"], each["worse"])
            for each in data_set["verdicts"]
            if each["metric"] == "kl" and each["significant"]
        }
        best, middle, twin, worst = (model.name for model in models)
        assert real == {(a, b) for a in (best, twin) for b in (middle, worst)} | {(middle, worst)}
    assert f"Q8_0.gguf has the lowest kl, but this data cannot tell it from {twin}" in document["summary"]


def test_every_report_shows_the_table_and_the_gate(cli, models):
    reports = [f"--report=r.{end}" for end in ("html", "md", "xml")]
    outcome = cli("compare", *models, *DATA, *reports, "--require", "kl<=0.05", "--require", "accuracy_delta>=-50%")
    assert outcome.status == 1 and "FAIL int3 on text.txt: kl<=0.05" in outcome.out
    for text in (outcome.out, *(Path(name).read_text(encoding="utf-8") for name in ("r.html", "r.md"))):
        assert "beats 2, 4" in text and "quiz.jsonl" in text
    assert len(ElementTree.parse("r.xml").findall("testsuite")) == 8


def test_what_cannot_be_compared_is_refused(cli, models, tmp_path):
    _, other = model_pair(tmp_path, "qwen2")
    assert cli("compare", models[0]).refused("at least two")
    assert cli("compare", models[0], models[0]).refused("given twice")
    assert cli("compare", models[0], other).status == 2
    assert cli("compare", *models[:2], *DATA, "--data", "x").refused("once for each --data")
    assert cli("compare", *models[:2], *DATA, "--require", "wer<=0.1").refused("no metric 'wer'")
    assert cli("compare", *models[:2], *DATA, "--stop", "x").refused("--stop does not apply")


JOB = """
model = "{model}"
window = 64
recipe = {{ bits = 4 }}
require = "kl<=9"

[[data]]
data = "text.txt"

[[data]]
data = "quiz.jsonl"
task = "multiple-choice"
shots = 1
require = "accuracy>=99%"
"""


@pytest.mark.parametrize("keep", ["--keep-models", "--no-keep-models"])
def test_a_job_quantizes_once_for_several_data_sets(cli, models, tmp_path, monkeypatch, keep):
    quantize, calls = JobRunner._quantize, []
    monkeypatch.setattr(JobRunner, "_quantize", lambda *given: calls.append(quantize(*given)))
    (tmp_path / "a.toml").write_text(JOB.format(model=models[0].with_name("float").as_posix()))
    for reused in (False, True):
        jobs = valid(cli("batch", "a.toml", keep, "--json", "--report", "r.html").json)["jobs"]
        assert [(job["name"], job["status"], job["reused"]) for job in jobs] == [
            ("a-text", 0, reused),
            ("a-quiz", 1, reused),
        ]
    assert len(calls) == 1 and jobs[1]["report"]["data"]["shots"] == 1
    assert len(list(tmp_path.glob("quantkit-batch/*/model"))) == (2 if keep == "--keep-models" else 0)


@pytest.mark.parametrize(
    ("kind", "flags", "metric"),
    [
        ("llama", ("multiple-choice", "--data", "quiz.jsonl"), "accuracy_norm_flips<=20%"),
        ("llama", ("generation", "--data", "quiz.jsonl", "--max-new-tokens", 2), "shared_prefix>=60%"),
        ("bert-embeddings", ("retrieval", "--data", "beir"), "ndcg_delta>=-10%"),
        ("bert-reranker", ("retrieval", "--data", "beir", "--candidates", 3), "ndcg_delta>=-20%"),
    ],
)
def test_a_search_and_a_baseline_take_a_task(cli, tmp_path, kind, flags, metric):
    write_model(kind, tmp_path / "float")
    write_beir(tmp_path / "beir")
    found = cli("search", "float", "-o", "found", "--task", *flags, "--require", metric, "--json")
    assert found.status == 0 and found.json["gate"]["checks"][0]["requirement"] == metric
    assert cli("quantize", "float", "--bits", 2, "-o", "poor").status == 0
    assert cli("eval", "found", "--task", *flags, "--report", "r.json").status == 0
    statuses = [cli("eval", name, "--task", *flags, "--baseline", "r.json").status for name in ("found", "poor")]
    assert statuses == [0, 1] and valid(json.loads(Path("r.json").read_text()))
