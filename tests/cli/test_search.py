import itertools

import pytest

import quantkit
from quantkit.checkpoint import open_checkpoint
from quantkit.data import collate, single_input
from quantkit.workflows import trials
from support import tiny
from support.calibrating import main_error, outlier_llama, quantized_tensors, token_rows

pytestmark = pytest.mark.filterwarnings("ignore::quantkit.QuantkitWarning")
ONE_LAYER = {"distilbert-classifier": {"n_layers": 1}, "bert-reranker": {"num_hidden_layers": 1}}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return outlier_llama(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def searched(cli, llama, tmp_path):
    token_rows(tmp_path / "rows.npz", 48, 32)
    return lambda *flags: cli("search", llama, "--data", "rows.npz", "--threads", 1, *flags)


def schemes(model):
    return {name: (tensor.scheme, len(tensor.plan.transforms)) for name, tensor in quantized_tensors(model).items()}


def test_a_size_is_used_well_and_the_recipe_gives_the_same_schemes(cli, searched, llama, tmp_path):
    found = searched("--max-size", "105kB", "--json").json
    assert found["gate"]["passed"] and 98_000 < found["bytes"] == open_checkpoint("tiny-mixed").nbytes <= 105_000
    assert len({scheme[:4] for scheme in found["schemes"]}) > 1
    errors = [point["metrics"]["kl"] for point in found["frontier"]]
    assert len(errors) >= 4 and errors == sorted(errors, reverse=True)
    assert sum(point["chosen"] for point in found["frontier"]) == 1
    assert sum(part["units"] for part in found["data"].values()) < 48
    fresh = token_rows(tmp_path / "fresh.npz", 16, 32, seed=1)
    assert main_error("tiny-mixed", data=fresh) == pytest.approx(found["metrics"]["kl"]["value"], rel=0.3)

    assert cli("quantize", llama, "--recipe", found["recipe_file"], "--data", "rows.npz", "-o", "again").status == 0
    assert schemes("again") == schemes("tiny-mixed")
    assert cli("quantize", llama, "-o", "tiny-mixed", "--force").status == 0
    assert not (tmp_path / found["recipe_file"]).exists()


def test_a_stricter_requirement_takes_a_larger_model(searched, tmp_path):
    sizes = []
    for bound in (0.02, 0.004):
        found = searched("--require", f"kl<={bound}", "--force", "--json").json
        assert found["gate"]["passed"] and bound / 5 < found["metrics"]["kl"]["value"] <= bound
        assert main_error("tiny-mixed", data=token_rows(tmp_path / "fresh.npz", 16, 32, seed=1)) < 1.1 * bound
        sizes.append(found["bytes"])
    assert sizes[0] < sizes[1]


def test_confirmation_is_on_samples_that_nothing_else_saw(searched, monkeypatch):
    measure, seen = trials.Trials.measure, []

    def watched(self, assignment, samples):
        seen.append({sample.digest for sample in samples})
        return measure(self, assignment, samples)

    monkeypatch.setattr(trials.Trials, "measure", watched)
    first_choice = iter([0])  # too small, so the first confirmation fails
    choose = trials.Trials.smallest_passing
    monkeypatch.setattr(trials.Trials, "smallest_passing", lambda *a: 0 if next(first_choice, 1) == 0 else choose(*a))
    outcome = searched("--require", "kl<=0.01", "--json")
    assert outcome.status == 0 and "failed on held-out data" in outcome.err
    (last,) = [digests for digests in seen[1:] if not digests & seen[0]]
    assert all(digests == last or not digests & last for digests in seen)
    assert len(last.union(*seen)) + outcome.json["data"]["calibration"]["units"] <= 48


@pytest.mark.parametrize("budget", [["--max-size", "1kB"], ["--require", "kl<=1e-6", "--require", "size_ratio<=0.3"]])
def test_an_impossible_budget_exits_1_with_the_best_found(searched, llama, budget):
    outcome = searched(*budget)
    assert outcome.status == 1 and "FAIL" in outcome.out and "The best that was found is tiny-mixed" in outcome.out
    assert open_checkpoint("tiny-mixed").nbytes <= 0.3 * open_checkpoint(llama).nbytes


@pytest.mark.parametrize(("target", "size"), [("gguf", "98kB"), ("compressed-tensors", "160kB")])
def test_a_target_can_export_what_is_found(cli, searched, target, size):
    pytest.importorskip("gguf")
    assert searched("--max-size", size, "--target", target).status == 0
    assert {scheme.bits for scheme, _ in schemes("tiny-mixed").values()} >= {4, 8}
    assert cli("export", "tiny-mixed", "--format", target, "-o", "out.gguf" if target == "gguf" else "out").status == 0


@pytest.mark.parametrize(("kind", "target"), [("resnet-timm", None), ("bert-embeddings", "onnx")])
def test_other_families_keep_their_schemes_through_the_recipe(tmp_path, kind, target):
    model, options = tiny.write_model(kind, tmp_path / "float"), {"limit": 8, "threads": 1}
    size = int(0.9 * open_checkpoint(quantkit.quantize(model, tmp_path / "plain")).nbytes)
    found = quantkit.search(model, tmp_path / "q.safetensors", max_size=size, target=target, **options)
    assert found.passed and found.recipe_file == tmp_path / "q.toml"
    again = quantkit.quantize(model, tmp_path / "again", recipe=found.recipe_file, **options)
    assert schemes(again) == schemes(found.output)


@pytest.mark.parametrize(
    ("kind", "requirement"),
    [
        ("distilbert-classifier", "accuracy_delta>=-1%"),
        ("distilbert-classifier", "flips<=1%"),
        ("bert-reranker", "spearman_delta>=-0.01"),
    ],
)
def test_a_metric_that_needs_labels_gives_a_small_model(cli, tmp_path, kind, requirement):
    model = tiny.write_model(kind, tmp_path / "float", **ONE_LAYER[kind])
    loaded = quantkit.load(model)
    texts = [" ".join(words) for words in itertools.permutations(["good", "bad", "the", "film", "was", "not"], 4)][:200]
    outputs = loaded(**collate([single_input(model, loaded.network.traits, t, None) for t in texts]))
    labels = outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs[:, 0]
    (tmp_path / "rows.csv").write_text(
        "text,label\n" + "".join(f"{t},{y}\n" for t, y in zip(texts, labels, strict=True))
    )
    outcome = cli("search", model, "--data", "rows.csv", "--require", requirement, "--threads", 1, "--json")
    assert outcome.status == 0, outcome.err
    assert outcome.json["gate"]["checks"][0]["value"] is not None
    assert outcome.json["metrics"]["size_ratio"]["value"] < 0.45


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--require", "accuracy_delta>=-1%"], "the built-in sample gives no accuracy_delta"),
        (["--require", "flips<=1%", "--data", "rows.csv", "--label-column", "none"], "rows.csv gives no flips"),
        (["--require", "spearman_delta>=-0.01", "--data", "rows.csv"], "rows.csv gives no spearman_delta"),
        (["--require", "accuracy.low>=0.5", "--data", "rows.csv"], "no interval"),
    ],
)
def test_a_metric_that_the_data_cannot_give_is_refused_before_the_work(cli, tmp_path, monkeypatch, flags, words):
    model = tiny.write_model("distilbert-classifier", tmp_path / "float", n_layers=1)
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"{'good ' * n},{n % 2}\n" for n in range(1, 17)))
    monkeypatch.setattr(
        "quantkit.workflows.search_candidates.quantize_weights", lambda *work: pytest.fail("the work began")
    )
    cli("search", model, *flags).refused(words)
    assert {path.name for path in tmp_path.iterdir()} == {"rows.csv", "float"}


def test_labels_that_no_requirement_needs_cannot_be_wrong(cli, tmp_path):
    model = tiny.write_model("distilbert-classifier", tmp_path / "float", n_layers=1)
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"{'good ' * n},odd{n}\n" for n in range(1, 17)))
    assert cli("search", model, "--data", "rows.csv", "--max-size", "1MB", "--threads", 1).status == 0


def test_threads_change_nothing(searched):
    found = [searched("--max-size", "100kB", "--json", "--force", "--threads", n).json for n in (1, 3)]
    assert found[0] | {"environment": 0} == found[1] | {"environment": 0}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "a budget"),
        (["--require", "kll<=1"], "Did you mean 'kl'"),
        (["--require", "cosine_distance<=1"], "no metric"),
        (["--require", "size_ratio>=0.5"], "upper bound"),
        (["--max-size", "big"], "not a size"),
        (["--max-size", "1MB", "--limit", 3], "at least 4"),
        (["--max-size", "1MB", "--exclude", "lm_haed"], "lm_head"),
        (["--max-size", "1MB", "-o", "mine.safetensors"], "mine.toml"),
    ],
)
def test_bad_usage_is_refused_and_writes_nothing(searched, tmp_path, flags, words):
    (tmp_path / "mine.toml").write_text("bits = 4")
    searched(*flags).refused(words)
    assert {path.name for path in tmp_path.iterdir()} == {"rows.npz", "mine.toml"}
