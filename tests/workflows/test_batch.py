import contextlib
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

import quantkit
from quantkit.execution.cluster import LostUnitError
from quantkit.workflows import job_runs
from quantkit.workflows.jobs import read_jobs
from quantkit.workflows.options import ExecutionOptions
from support.files import contents, edit_tensors
from support.kills import left_by_kills, plant, tree
from support.reports import valid
from support.tiny import write_model

MODELS = Path(__file__).parents[2] / "models"
LM = 'model = "../lm"\ndata = "text.txt"\nwindow = 32\nlimit = 6\nrequire = ["kl<=0.5"]\n'
TEXT = "The cat and the dog went over the hill, and nobody saw where they went after that. " * 20


@pytest.fixture
def jobs(tmp_path):
    write_model("llama", tmp_path / "lm")
    write_model("distilbert-classifier", tmp_path / "classifier")
    folder = tmp_path / "jobs"
    folder.mkdir()
    (folder / "text.txt").write_text(TEXT)
    (folder / "lm.toml").write_text(LM)
    (folder / "rows.toml").write_text('model = "../classifier"\nlimit = 6')
    return folder


@pytest.fixture
def steps(monkeypatch):
    """The steps that were really done."""
    done = []

    def watch(name):
        real = getattr(job_runs, name)
        monkeypatch.setattr(job_runs, name, lambda *args, **more: done.append(name) or real(*args, **more))

    watch("quantize")
    watch("measure")
    return done


def test_a_job_gives_what_the_two_commands_give(cli, jobs):
    (jobs / "lm.toml").write_text(
        LM + 'presets = ["plain", "fast"]\n[calibrate]\ndata = "text.txt"\nlimit = 2\nwindow = 32'
    )
    outcome = cli("batch", jobs, "--json")
    assert outcome.status == 0
    plain, fast, rows = valid(outcome.json)["jobs"]
    assert [job["name"] for job in (plain, fast, rows)] == ["lm-plain", "lm-fast", "rows"]
    assert not any("--data" in warning for warning in plain["report"]["warnings"])
    by_hand = quantkit.quantize("lm", "a/b/c", preset="fast", data=jobs / "text.txt", limit=2, window=32)
    assert contents(by_hand) == contents(Path(fast["output"]))
    report = quantkit.evaluate(by_hand, data=jobs / "text.txt", window=32, limit=6, require="kl<=0.5")
    assert report.to_dict() | {"model": "lm-fast", "warnings": fast["report"]["warnings"]} == fast["report"]
    assert set(report.warnings) <= set(fast["report"]["warnings"])  # A job has those of quantizing too.
    assert json.loads(Path("quantkit-batch/lm-fast/report.json").read_text()) == fast["report"]


def test_a_jobs_architecture_file_is_found_beside_it(jobs):
    (jobs / "net.py").touch()
    (jobs / "own.toml").write_text('model = "../lm"\narchitecture = "net.py:Net"')
    assert [run.loading.architecture for run in read_jobs(jobs / "own.toml")] == [f"{jobs.resolve() / 'net.py'}:Net"]


def test_a_tightened_budget_is_judged_without_running_again(cli, jobs, steps):
    first = cli("batch", jobs, "--json").json
    steps.clear()
    assert cli("batch", jobs, "--json").json["jobs"] == [job | {"reused": True} for job in first["jobs"]]
    (jobs / "lm.toml").write_text(LM.replace("0.5", "1e-9"))
    outcome = cli("batch", jobs)
    assert (outcome.status, steps) == (1, [])
    assert "FAIL lm: kl<=1e-9: measured" in outcome.out
    assert "2 jobs: 1 passed, 1 failed." in outcome.out


def _edit(path, old, new):
    """In place, and with the same time of modification."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _flip(path):
    raw = path.read_bytes()
    path.write_bytes(raw[:-1] + bytes([raw[-1] ^ 1]))


BOTH = ["quantize", "measure"]
CHANGES = {
    "comment": (lambda: _edit(Path("jobs/lm.toml"), b"model", b"# Why.\nmodel"), []),
    "touch": (lambda: Path("lm/model.safetensors").touch(), []),
    "data": (lambda: _edit(Path("jobs/text.txt"), b"cat", b"hen"), ["measure"]),
    "limit": (lambda: _edit(Path("jobs/lm.toml"), b"= 6", b"= 5"), ["measure"]),
    "recipe": (lambda: _edit(Path("jobs/lm.toml"), b"model", b"recipe = { bits = 4 }\nmodel"), BOTH),
    "weights": (lambda: edit_tensors(Path("lm"), lambda tensors: tensors["model.norm.weight"].fill(1)), BOTH),
    "config": (lambda: _edit(Path("lm/config.json"), b"10000.0", b"20000.0"), BOTH),
    "output lost": (lambda: shutil.rmtree("quantkit-batch/lm/model"), BOTH),
    "output damaged": (lambda: _flip(Path("quantkit-batch/lm/model/quantized.safetensors")), BOTH),
    "state damaged": (lambda: _edit(Path("quantkit-batch/lm/state.json"), b'"value": 0.', b'"value": 0.0'), BOTH),
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_what_a_change_of_content_touches_is_done_again(cli, jobs, steps, name):
    assert cli("batch", "jobs/lm.toml").status == 0
    steps.clear()
    change, expected = CHANGES[name]
    change()
    assert (cli("batch", "jobs/lm.toml").status, steps) == (0, expected)


def test_force_another_backend_and_a_first_page_run_again(cli, jobs, steps):
    cli("batch", "jobs/lm.toml", "--backend", "native")
    for flags, expected in (
        (["--report", "r.html"], ["measure"]),
        (["--force"], BOTH),
        (["--backend=reference"], BOTH),
    ):
        steps.clear()
        assert (cli("batch", "jobs/lm.toml", *flags).status, steps) == (0, expected)


def test_results_alone_serve_in_another_checkout(cli, jobs, steps, tmp_path_factory, monkeypatch):
    assert cli("batch", "jobs", "--no-keep-models").status == 0
    assert not list(Path("quantkit-batch").rglob("*.safetensors"))
    monkeypatch.chdir(shutil.copytree(jobs.parent, tmp_path_factory.mktemp("other") / "checkout"))
    steps.clear()
    assert (cli("batch", "jobs", "--no-keep-models").status, steps) == (0, [])


def test_a_mistyped_key_stops_all_before_any_runs(cli, jobs):
    (jobs / "z.toml").write_text(LM.replace("require", "requires"))
    assert cli("batch", jobs).refused("z.toml", "Did you mean 'require'")
    assert not Path("quantkit-batch").exists()


def test_a_failing_job_stops_no_other_and_the_worst_status_wins(cli, jobs, tmp_path):
    edit_tensors(write_model("llama", tmp_path / "nan"), lambda t: t["model.embed_tokens.weight"].fill(float("nan")))
    for name, old, new in (
        ("a", "../lm", "../nan"),
        ("b", "0.5", "0"),
        ("y", "text.txt", "no.txt"),
        ("z", "kl", "wer"),
    ):
        (jobs / f"{name}.toml").write_text(LM.replace(old, new))
    outcome = cli("batch", jobs, "--json")
    statuses = {job["name"]: job["status"] for job in valid(outcome.json)["jobs"]}
    assert (outcome.status, statuses) == (2, {"a": 2, "b": 1, "lm": 0, "rows": 0, "y": 2, "z": 2})
    assert outcome.err.index("no.txt") < outcome.err.index("no metric 'wer'") < outcome.err.index("Running")


def test_an_unforeseen_fault_is_one_jobs_too(cli, jobs, monkeypatch):
    real = job_runs.measure
    monkeypatch.setattr(
        job_runs, "measure", lambda pair, options, *rest: 1 / 0 if options.data else real(pair, options, *rest)
    )
    outcome = cli("batch", jobs)
    assert outcome.status == 3
    assert "ERROR lm: ZeroDivisionError" in outcome.out
    assert "1 passed, 1 could not run" in outcome.out


def test_a_job_that_ends_its_workers_stops_no_other(cli, jobs, monkeypatch):
    class Fragile:
        def map(self, work, plans):
            for plan in plans:
                if plan.run.name == "lm":
                    raise LostUnitError("Its workers died.")
                yield work(plan)

    monkeypatch.setattr(
        "quantkit.workflows.batch.connect_cluster",
        lambda _: contextlib.nullcontext(ExecutionOptions(threads=1, executor=Fragile())),
    )
    outcome = cli("batch", jobs, "--json")
    assert (outcome.status, [job["status"] for job in outcome.json["jobs"]]) == (3, [3, 0])


def test_a_job_can_have_a_baseline_and_never_overwrites_it(cli, jobs):
    cli("batch", "jobs/lm.toml")
    shutil.copy("quantkit-batch/lm/report.json", jobs / "old.json")
    (jobs / "lm.toml").write_text(LM + 'baseline = "old.json"\nrecipe = { bits = 4 }')
    assert "FAIL lm: kl no worse than the baseline" in cli("batch", "jobs/lm.toml").out
    (jobs / "lm.toml").write_text(LM + 'baseline = "../quantkit-batch/lm/report.json"')
    outcome = cli("batch", "jobs/lm.toml")
    assert (outcome.status, "reads it" in outcome.out) == (2, True)


def test_a_stop_at_any_write_leaves_whole_files_and_resumes(cli, jobs, steps, monkeypatch):
    cli("batch", "jobs/lm.toml", "-o", "whole")
    real = job_runs.atomic.write_text
    for allowed in range(3):  # the state after quantizing, the state after measuring, and the report
        writes = itertools.count()

        def stopping(path, text, writes=writes, allowed=allowed):
            if next(writes) == allowed:
                raise KeyboardInterrupt
            real(path, text)

        monkeypatch.setattr(job_runs.atomic, "write_text", stopping)
        assert cli("batch", "jobs/lm.toml", "-o", f"out{allowed}").status == 130
        steps.clear()
        assert (cli("batch", "jobs/lm.toml", "-o", f"out{allowed}").status, steps) == (0, BOTH[allowed:])
        assert contents(Path(f"out{allowed}")) == contents(Path("whole"))


@pytest.mark.hub
def test_the_budgets_of_four_public_models_hold(cli):
    names = (
        "SmolLM2-135M-Instruct",
        "all-MiniLM-L6-v2",
        "distilbert-base-uncased-finetuned-sst-2-english",
        "resnet18.a1_in1k",
    )
    outcome = cli("batch", *(MODELS / f"{name}.toml" for name in names), "--no-keep-models")
    assert outcome.status == 0, outcome.out


@pytest.mark.parametrize("name", ["report.json", "state.json"])
def test_a_file_of_the_users_in_a_jobs_folder_is_kept(cli, tmp_path, name):
    theirs = write_model("llama", tmp_path / "tiny") / name
    theirs.write_text('{"mine": true}')
    (tmp_path / "tiny.toml").write_text('model = "tiny"')
    outcome = cli("batch", "tiny.toml", "-o", ".", "--force")
    assert outcome.status == 2
    assert f"{name}: not quantkit's own output" in outcome.out
    assert theirs.read_text() == '{"mine": true}'


@pytest.mark.skipif(os.name == "nt", reason="a dead run's workspace is told by its flock")
def test_a_rerun_clears_up_after_a_kill_at_any_step_that_follows_the_measuring(jobs, tmp_path):
    output, job = tmp_path / "out", jobs / "lm.toml"
    quantkit.batch(job, output)
    job.write_text(LM.replace("limit = 6", "limit = 1"))
    states = left_by_kills(output, lambda: quantkit.batch(job, output, keep_models=False))
    measured = [state for state in states if state["lm/state.json"] != states[0]["lm/state.json"]]
    dropping = [state for state in states if any("unwanted" in name for name in state)]
    assert len(measured) > 4
    for state in (*measured, dropping[0]):
        shutil.rmtree(output)
        assert quantkit.batch(job, plant(output, state), keep_models=False).passed
        assert list(tree(output)) == ["lm", "lm/report.json", "lm/state.json"], list(state)
