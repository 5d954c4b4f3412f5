"""A baseline that keeps each unit's error is compared unit by unit."""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.data import Sample
from quantkit.evaluation import unit_errors
from quantkit.evaluation.accumulators import Distribution, Mean
from quantkit.evaluation.baseline import Baseline
from quantkit.evaluation.intervals import Estimate, t_quantile
from quantkit.evaluation.paired import PairedUnits
from quantkit.evaluation.tasks import known_metrics
from quantkit.evaluation.unit_errors import UnitErrors
from support.reports import quantized_pair, valid
from support.scoring import rows, scored
from support.tiny import write_model

SCRIPTS = Path(__file__).parents[2] / "scripts"
WINDOWS = {"window": 64, "limit": 12}
FLAGS = ("--window", 64, "--limit", 12)


def _to_metric(name):
    return known_metrics()[name].degradation.to_metric


def report(errors, samples=None, **counts):
    """A report on rows with these KLs. `counts` gives each row's degradation in other metrics."""
    samples = samples or rows([None] * len(errors))
    units = UnitErrors.of(samples, {name: (each, 1) for name, each in {"kl": errors, **counts}.items()}).to_dict()
    metrics = {name: Estimate(_to_metric(name)(each.mean())) for name, each in counts.items()}
    metrics["kl"], spread = Mean.of(errors).estimate(), {"metric": "kl", **Distribution.of(errors).histogram()}
    data = {"units": len(errors), "unit": "row"}
    return quantkit.Report("m", "t", len(errors), "", {}, {}, metrics, data=data, spread=spread, units=units)


def failed(old, new, tolerance=None):
    return [check.metric for check in Baseline.read(old).checks(new, tolerance) if not check.passed]


def two_runs(seed, units, factor, between, within):
    """Errors that differ by `between` from unit to unit, and by `within` from run to run, in their logarithms."""
    generator = np.random.default_rng(seed)
    hardness = 1e-4 * generator.lognormal(0, between, units)
    return [report(scale * hardness * generator.lognormal(0, within, units)) for scale in (1, factor)]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paired")
    quantkit.evaluate(quantized_pair(folder), report=folder / "old.json", **WINDOWS)
    quantkit.quantize(folder / "float", folder / "coarse", bits=4)
    return folder


def test_a_small_rise_in_every_window_fails_though_the_intervals_overlap():
    old, new = two_runs(0, 12, 1.12, between=0.3, within=0.03)
    assert failed(old, new) == ["kl", "typical_kl"]
    assert failed(replace(old, units={}), new) == []
    assert failed(old, new, tolerance=0.15) == []
    assert failed(new, old, tolerance=0) == []


def test_a_heavy_tail_hides_no_regression():
    assert all("typical_kl" in failed(*two_runs(seed, 200, 2.5, between=4, within=2)) for seed in range(10))


@pytest.mark.parametrize(("units", "between", "within"), [(4, 0.3, 0.05), (12, 0.3, 0.05), (40, 4, 2)])
def test_a_model_that_is_no_worse_seldom_fails_even_with_no_tolerance(units, between, within):
    assert sum(bool(failed(*two_runs(seed, units, 1, between, within), tolerance=0)) for seed in range(100)) <= 5


def test_a_pass_names_a_regression_just_past_which_it_would_have_failed():
    generator = np.random.default_rng(0)
    before, wobble = generator.lognormal(size=20), generator.lognormal(0, 0.2, 20)
    wobble /= np.exp(np.log(wobble).mean())
    checks, described = Baseline.read(report(before)).compare(report(before * wobble))
    factor = checks[-1].could_miss / checks[-1].value
    assert f"{factor - 1:.0%} in typical_kl" in described["note"]
    verdicts = ["typical_kl" in failed(report(before), report(before * wobble * factor * by)) for by in (0.99, 1.01)]
    assert verdicts == [False, True]


def test_lost_answers_fail_once_they_are_more_than_chance():
    def lost(count):
        return report(np.ones(200), accuracy_delta=(np.arange(200) < count).astype(float))

    assert [failed(lost(2), lost(count)) for count in (5, 16)] == [[], ["accuracy_delta"]]


@pytest.mark.parametrize("distinct", [1, 2, 5])
def test_repeats_add_no_evidence(distinct, recwarn):
    samples, before = rows([None] * distinct), np.ones(distinct)
    after = np.resize([1.9, 0.9], distinct)
    old, new = (report(np.tile(errors, 100), samples * 100) for errors in (before, after))
    assert failed(old, new) == []
    assert Baseline.read(old).compare(new)[1]["paired_units"] == distinct
    assert failed(old, report(np.tile(50 * before, 100), samples * 100))
    assert any("only a gross regression" in str(each.message) for each in recwarn) == (distinct < 4)


@pytest.mark.parametrize("kind", ["distilbert-classifier", "bert-embeddings"])
def test_identical_rows_pass_on_another_backend(cli, tmp_path, kind):
    (tmp_path / "same.txt").write_text("The cat went over the hill.\n" * 100)
    flags = (quantized_pair(tmp_path, kind), "--data", "same.txt")
    assert cli("eval", *flags, "--backend", "reference", "--report", "old.json").status == 0
    outcome = cli("eval", *flags, "--baseline", "old.json")
    assert outcome.status == 0
    assert "1 distinct row" in outcome.err


def test_the_kept_units_are_capped_and_do_not_depend_on_order_or_batches(monkeypatch):
    monkeypatch.setattr(unit_errors, "KEPT_UNITS", 20)
    samples = rows([None] * 150) * 2

    def kept(order, batches):
        total = UnitErrors()
        for part in np.array_split(order, batches):
            total.merge(UnitErrors.of([samples[index] for index in part], {"kl": (part % 150, 1)}))
            assert len(total.units) <= 22
        return total.to_dict()

    whole = kept(np.arange(300), 1)
    assert whole == kept(np.random.default_rng(0).permutation(300), 37)
    assert whole["counts"] == [2] * 20


def test_a_regression_in_the_units_past_the_cap_fails(monkeypatch):
    monkeypatch.setattr(unit_errors, "KEPT_UNITS", 5)
    old = report(np.arange(1000.0, 1200))
    kept = np.isin(np.arange(1000.0, 1200), old.units["errors"]["kl"]["totals"])
    assert failed(old, report(np.arange(1000.0, 1200) * np.where(kept, 1, 2))) == ["kl"]


@pytest.mark.parametrize(
    "kind",
    [
        "llama",
        "roberta-masked-lm",
        "bert-tagger",
        "distilbert-classifier",
        "bert-reranker",
        "bert-embeddings",
        "vit",
        "wav2vec2",
    ],
)
def test_every_task_keeps_units_that_add_up_to_its_metrics(tmp_path, kind):
    options = {"limit": 8, **({"window": 32} if kind == "llama" else {})}
    old = quantkit.evaluate(quantized_pair(tmp_path, kind), **options)
    assert_units_add_up(valid(old.to_dict())["units"], old.metrics)
    coarse = quantkit.evaluate(quantkit.quantize(tmp_path / "float", tmp_path / "coarse", bits=4), **options)
    assert failed(old, old, tolerance=0) == []
    assert f"typical_{old.spread['metric']}" in failed(old, coarse)


def assert_units_add_up(units, metrics):
    pairs = PairedUnits.of(units, units)
    for name in metrics.keys() - {"size_ratio", "kl_p99", "neighbour_overlap", "spearman_delta"}:
        assert _to_metric(name)(pairs.mean(name).after) == pytest.approx(metrics[name].value, 1e-4, 1e-9)


def test_labelled_rows_add_up(tmp_path):
    lines = [{"text": f"Row {n} went over {'the hill ' * n}", "label": n % 2} for n in range(30)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    measured = quantkit.evaluate(
        quantized_pair(tmp_path, "distilbert-classifier", bits=4), data=tmp_path / "rows.jsonl"
    )
    assert {"accuracy_delta", "flips"} <= measured.units["errors"].keys()
    assert_units_add_up(measured.units, measured.metrics)


def test_transcribed_clips_add_up_without_those_that_have_no_transcript(tmp_path):
    generator = np.random.default_rng(0)
    clips = [
        Sample({"input_values": np.full(9, n)}, label=label) for n, label in enumerate(["a b", None, "c", "d e f"])
    ]
    outputs = generator.normal(size=(2, 4, 20, 32))
    outputs[1, :, 10, 4] = 9  # the space between words
    assert_tally_adds_up("speech-ctc", clips, *outputs, write_model("wav2vec2", tmp_path))


def test_arrays_add_up(tmp_path):
    outputs = np.random.default_rng(0).normal(size=(2, 9, 16))
    assert_tally_adds_up("tensors", rows([None] * 9), *outputs, tmp_path)


def assert_tally_adds_up(name, samples, expected, actual, folder):
    task, accumulated = scored(name, samples, expected, actual, folder)
    assert_units_add_up(accumulated["units"].to_dict(), task.summarize(accumulated).metrics)


def test_threads_and_batches_change_no_unit(home):
    other = quantkit.evaluate(home / "small", threads=2, batch_size=5, cache=False, **WINDOWS)
    assert other.to_dict()["units"] == json.loads((home / "old.json").read_text())["units"]


def test_the_tolerance_is_a_flag_a_keyword_and_a_job_key(cli, home, tmp_path):
    flags = (home / "coarse", *FLAGS, "--baseline", home / "old.json", "--json")
    assert cli("eval", *flags).json["baseline"]["tolerance"] == 0.05
    assert cli("eval", *flags, "--tolerance", "1000000%").status == 0
    assert (
        quantkit.evaluate(home / "coarse", baseline=home / "old.json", tolerance=0.5, **WINDOWS).baseline["tolerance"]
        == 0.5
    )
    job = f"model = '{home / 'float'}'\nbaseline = '{home / 'old.json'}'\nwindow = 64\nlimit = 12\ntolerance = 0.2\n"
    variants = '[[variants]]\nname = "a"\n[[variants]]\nname = "b"\ntolerance = "1000000%"\n'
    (tmp_path / "job.toml").write_text(job + "recipe = { bits = 4 }\n" + variants)
    jobs = cli("batch", "job.toml", "--json").json["jobs"]
    assert [(job["status"], job["report"]["baseline"]["tolerance"]) for job in jobs] == [(1, 0.2), (0, 10_000)]


@pytest.mark.parametrize("tolerance", ["-1%", "nan", "inf", "much", "", "1e999"])
def test_a_tolerance_that_is_no_share_is_refused(cli, home, tolerance):
    assert cli("eval", home / "small", "--baseline", home / "old.json", f"--tolerance={tolerance}").refused("tolerance")


def test_a_tolerance_that_lacks_a_baseline_or_a_percent_sign_draws_warnings(cli, home):
    outcome = cli("eval", home / "small", *FLAGS, "--tolerance", "5")
    assert 'Did you mean "5%"?' in outcome.err
    assert "no baseline" in outcome.err


def test_a_baseline_with_no_units_is_compared_by_intervals_with_a_note(cli, home, tmp_path):
    document = json.loads((home / "old.json").read_text())
    del document["units"], document["schemes"]
    (tmp_path / "old.json").write_text(json.dumps(document))
    outcome = cli("eval", home / "small", *FLAGS, "--baseline", "old.json")
    assert outcome.status == 0
    assert "only whole intervals are compared" in outcome.out
    assert cli("eval", home / "coarse", *FLAGS, "--baseline", "old.json").status == 1


@pytest.mark.parametrize(("freedom", "tabled"), [(3, 5.841), (6, 3.707), (11, 3.106), (120, 2.617)])
def test_students_quantile_at_half_a_percent(freedom, tabled):
    assert t_quantile(freedom, 0.995) == pytest.approx(tabled, rel=0.003)


@pytest.mark.parametrize("calibrate", [False, True])
def test_the_false_alarm_script_runs(tmp_path, monkeypatch, capsys, calibrate):
    words = np.random.default_rng(0).choice(["the", "cat", "and", "dog", "went", "over", "a", "hill"], (40, 12))
    (tmp_path / "rows.txt").write_text("\n".join(map(" ".join, words)))
    flags = [write_model("bert-embeddings", tmp_path / "m"), "--data", tmp_path / "rows.txt", "--limit", 12]
    flags += ["--units", 8, "--trials", 20]
    flags += ["--preset", "fast", "--calibrate", tmp_path / "rows.txt", "--samples", 2] * calibrate
    flags += ["--calibration-limit", 20] * calibrate
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr(sys, "argv", ["script", *map(str, flags)])
    assert runpy.run_path(str(SCRIPTS / "baseline_false_alarms.py"))["main"]() == 0
    assert "of 20 trials failed, on 8 of 12 units" in capsys.readouterr().out
