import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import quantkit
from extensions.task import LastToken
from quantkit.data import load_tokenizer
from quantkit.evaluation.tasks import TASKS
from support.reports import quantized_pair, valid

WORDS = ("the", "river", "was", "cold", "and", "we", "walked", "home", "after", "dark")
LINES = [" ".join(np.random.default_rng(seed).choice(WORDS, 4 + seed % 7)) for seed in range(60)]
TASK = ("--task", "last-token", "--data", "passages.txt")


@pytest.fixture(autouse=True)
def registered(monkeypatch, tmp_path):
    monkeypatch.setitem(TASKS, LastToken.name, LastToken)
    (tmp_path / "passages.txt").write_text("\n".join(LINES))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    int8 = quantized_pair(folder)
    return {"float": folder / "float", "int8": int8, "int4": quantkit.quantize(folder / "float", folder / "w4", bits=4)}


def last_token_scores(folder):
    """Each line's five likeliest last tokens and the mean loss, one line at a time and apart from `eval`."""
    model, tokenizer = quantkit.load(folder), load_tokenizer(folder)
    tops, losses = [], []
    for line in LINES:
        *context, last = tokenizer.encode(line)
        logits = model(input_ids=np.array([context]))[0, -1].astype(np.float64)
        tops.append(set(np.argsort(-logits)[:5]))
        losses.append(np.logaddexp.reduce(logits) - logits[last])
    return tops, np.mean(losses)


def test_its_figures_match_a_direct_computation(cli, models):
    report = valid(cli("eval", models["int4"], *TASK, "--json").json)
    (before, float_loss), (after, quantized_loss) = map(last_token_scores, (models["float"], models["int4"]))
    overlap = np.mean([len(a & b) / 5 for a, b in zip(before, after, strict=True)])
    assert 0 < overlap < 1
    assert report["metrics"]["top5_overlap"]["value"] == pytest.approx(overlap)
    assert report["float"]["last_token_loss"] == pytest.approx(float_loss, rel=1e-5)
    assert report["quantized"]["last_token_loss"] == pytest.approx(quantized_loss, rel=1e-5)
    assert (report["task"], report["data"]["unit"], report["data"]["units"]) == ("last-token", "passage", len(LINES))


def test_requirements_know_its_metrics_and_their_directions(cli, models):
    def require(text):
        return cli("eval", models["int4"], *TASK, "--require", text)

    assert require("top5_overlap.low>=20%").status == 0
    assert require("top5_overlap>=99.9%").status == 1
    assert require("float.last_token_loss<=0.1").status == 1
    assert 'Did you mean "top5_overlap>=90%"?' in require("top5_overlap<=90%").err
    assert "a higher last_token_loss is worse" in require("last_token_loss>=1").err
    assert require("kl<=1").refused("no metric 'kl'", "top5_overlap")
    assert cli("eval", models["int4"], "--require", "top5_overlap>=20%").refused("no metric 'top5_overlap'")


def test_every_report_format_shows_it(cli, models):
    outcome = cli("eval", models["int4"], *TASK, *(f"--report=r.{end}" for end in ("json", "md", "html", "xml")))
    report = valid(json.loads(Path("r.json").read_text()))
    value, page = report["metrics"]["top5_overlap"]["value"], Path("r.html").read_text(encoding="utf-8")
    for text in (outcome.out, Path("r.md").read_text(encoding="utf-8"), page):
        for words in ("top5_overlap", f"{value:.2%}", "last token loss", "60 passages", "top 5 candidates"):
            assert words in text
    assert "top-5 candidates that both models share" in page
    assert "Higher and to the left is better" in page
    assert float(ElementTree.parse("r.xml").find(".//property[@name='top5_overlap']").get("value")) == value


def test_a_baseline_is_paired_on_its_units(cli, models):
    for name in ("int8", "int4"):
        assert cli("eval", models[name], *TASK, "--report", f"{name}.json").status == 0
    assert cli("eval", models["int8"], *TASK, "--baseline", "int4.json").status == 0
    worse = cli("eval", models["int4"], *TASK, "--baseline", "int8.json", "--json")
    (check,) = worse.json["gate"]["checks"]
    assert (worse.status, check["metric"], worse.json["baseline"]["paired_units"]) == (1, "top5_overlap", len(LINES))
    assert "of 60 passages" in check["reason"]
    assert cli("eval", models["int8"], "--baseline", "int8.json").refused("last-token", "causal-lm")


def test_a_baseline_that_could_check_nothing_is_refused(cli, models):
    assert cli("eval", models["int8"], *TASK, "--limit", 1, "--report", "one.json").status == 0
    assert cli("eval", models["int4"], *TASK, "--limit", 1, "--baseline", "one.json").refused("on 1 passage")


def test_a_task_that_is_unknown_or_does_not_fit_is_refused(cli, models, tmp_path):
    assert cli("eval", models["int8"], "--task", "last-tokens").refused("last-tokens", "last-token")
    assert cli("eval", models["int8"], "--task", "embeddings").refused("does not fit", "generation, last-token")
    assert cli("eval", quantized_pair(tmp_path / "bert", "bert"), *TASK).refused("last-token does not fit")
