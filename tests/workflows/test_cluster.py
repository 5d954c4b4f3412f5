import contextlib
import itertools
import os
import socket
import warnings
from functools import partial
from pathlib import Path

import pytest

import quantkit
from quantkit.backends.native import kernel_sets
from quantkit.base import progress
from quantkit.base.errors import collecting_warnings, warn
from quantkit.execution.cluster import LostUnitError, connect
from quantkit.workflows.cluster import connect_cluster
from quantkit.workflows.options import ExecutionOptions
from support import onnx_graphs
from support.cluster import loopback
from support.files import contents, edit_tensors, shard
from support.reports import valid
from support.tiny import write_model

pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with loopback(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(running, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shard(write_model("llama", tmp_path / "lm", num_hidden_layers=2))
    running.grow(2)
    return running


class Killer:
    """Listens to progress, and kills a worker at the first sign of the work that starts with `label`."""

    def __init__(self, cluster, label):
        self.cluster, self.label = cluster, label

    def note(self, message):
        if message.startswith(self.label) and len(self.cluster.workers) == 2:
            self.cluster.kill_worker()

    def track(self, label, total):
        return contextlib.nullcontext(lambda amount: self.note(label))


@contextlib.contextmanager
def killing(cluster, label):
    with progress.listening(Killer(cluster, label)), warnings.catch_warnings():
        warnings.simplefilter("ignore", quantkit.QuantkitWarning)
        yield
    assert len(cluster.workers) == 1


def figures(report):
    return {key: value for key, value in report.items() if key != "environment"}


def test_units_reach_both_workers_in_order_and_the_work_is_loaded_once_on_each(cluster):
    def work(calls, unit):
        warn("Heard on a worker.")
        return unit, os.getpid(), next(calls)

    with (
        connect_cluster(ExecutionOptions(cluster=cluster.address)) as connected,
        collecting_warnings() as warned,
        pytest.warns(UserWarning),
    ):
        results = list(connected.executor.map(partial(work, itertools.count()), range(12)))
    assert [unit for unit, _, _ in results] == list(range(12))
    assert warned == ["Heard on a worker."]
    for worker in cluster.workers:
        calls = sorted(call for _, process, call in results if process == worker.pid)
        assert calls == list(range(len(calls))) != []


@pytest.mark.parametrize("kind", ["llama", "bert-embeddings"])
def test_the_commands_give_the_bytes_and_figures_of_one_machine(cli, cluster, kind):
    write_model(kind, "float")
    quantizing = ("quantize", "float", "--preset", "fast", "--limit", 3)
    assert (
        cli(*quantizing, "-o", "one").status == cli(*quantizing, "-o", "many", "--cluster", cluster.address).status == 0
    )
    assert contents(Path("many")) == contents(Path("one"))
    measuring = ("eval", "one", "--limit", 6, "--batch-size", 2, "--no-cache", "--json")
    report = valid(cli(*measuring, "--cluster", cluster.address).json)
    assert report["environment"]["workers"] == 2
    assert figures(report) == figures(cli(*measuring).json)


def test_an_imported_graph_gives_the_bytes_and_figures_of_one_machine(cli, cluster, tmp_path):
    file, data = onnx_graphs.with_data("cnn", tmp_path)
    quantizing, on_workers = ("quantize", file, "--preset", "accurate", "--data", data), ("--cluster", cluster.address)
    assert cli(*quantizing, "-o", "one").status == cli(*quantizing, "-o", "many", *on_workers).status == 0
    assert contents(Path("many")) == contents(Path("one"))
    measuring = ("eval", "one", "--data", data, "--batch-size", 8, "--no-cache", "--json")
    assert figures(cli(*measuring, *on_workers).json) == figures(cli(*measuring).json)


def test_bad_input_on_a_worker_is_the_same_refusal(cli, cluster):
    edit_tensors(write_model("llama", "nan"), lambda tensors: tensors["model.embed_tokens.weight"].fill(float("nan")))
    assert cli("quantize", "nan", "--cluster", cluster.address).refused("embed_tokens", "NaN")
    assert sorted(path.name for path in Path().iterdir()) == ["lm", "nan"]


@pytest.mark.parametrize(
    ("label", "options"), [("Quantizing", {}), ("Calibrating", {"preset": "accurate", "limit": 40, "window": 64})]
)
def test_a_worker_killed_while_quantizing_changes_no_byte(cluster, label, options):
    with killing(cluster, label):
        many = quantkit.quantize("lm", "many", cluster=cluster.address, **options)
    assert contents(many) == contents(quantkit.quantize("lm", "one", **options))


def test_a_worker_killed_while_evaluating_changes_no_figure(cluster):
    model, options = quantkit.quantize("lm"), {"window": 64, "limit": 24, "batch_size": 2, "cache": False}
    with killing(cluster, "Evaluating"):
        report = quantkit.evaluate(model, cluster=cluster.address, **options)
    assert figures(report.to_dict()) == figures(quantkit.evaluate(model, **options).to_dict())


def test_a_worker_killed_in_a_batch_changes_no_job(cluster):
    for size in (16, 32, 48, 64):
        Path(f"b{size}.toml").write_text(f'model = "lm"\nwindow = 32\nlimit = 8\nrecipe = {{ block_size = {size} }}')
    with killing(cluster, "[1/4]"):
        many = quantkit.batch(".", "many", cluster=cluster.address)
    assert many.passed
    for there, here in zip(many.jobs, quantkit.batch(".", "one", cache=False).jobs, strict=True):
        assert contents(Path(there["output"])) == contents(Path(here["output"]))
        assert figures(there["report"]) == figures(here["report"])


def test_a_worker_of_another_kernel_set_or_version_is_refused(cli, cluster, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("quantkit.workflows.cluster.__version__", "0.0.0")
        assert cli("quantize", "lm", "--cluster", cluster.address).refused("tcp://127.0.0.1", "version", "0.0.0")
    if len(kernel_sets()) > 1 and "QUANTKIT_ISA" not in os.environ:
        monkeypatch.setenv("QUANTKIT_ISA", "portable")
        assert cli("quantize", "lm", "--cluster", cluster.address).refused("kernel set", "portable")
    assert not Path("lm-int8").exists()


def test_a_worker_that_differs_only_after_the_start_is_refused_too(cluster, tmp_path):
    version = tmp_path / "version"
    version.write_text("1")
    with connect(cluster.address, lambda: {"version": version.read_text()}) as executor:
        version.write_text("2")
        with pytest.raises(quantkit.InputError, match="its version is 2"):
            list(executor.map(abs, [1]))


def test_a_worker_that_dies_during_the_first_check_leaves_the_work_to_the_other(cluster):
    survivor, doomed = (worker.pid for worker in cluster.workers)

    def identify():
        return os._exit(1) if os.getpid() == doomed else {"version": "1"}

    with connect(cluster.address, identify) as executor:
        assert executor.size == 1
        assert list(executor.map(lambda unit: (unit, os.getpid()), range(4))) == [(n, survivor) for n in range(4)]
    assert cluster.workers.pop().wait() == 1


def test_a_worker_whose_check_fails_is_refused_and_not_taken_for_dead(cluster):
    here = os.getpid()

    def identify():
        return {"version": "1" if os.getpid() == here else Path("kernels.so").read_text()}

    with pytest.raises(quantkit.InputError, match=r"cannot run this.*kernels\.so"), connect(cluster.address, identify):
        pass


def test_a_unit_that_ends_every_worker_and_then_no_worker_are_clear_errors(cluster, monkeypatch):
    with (
        connect_cluster(ExecutionOptions(cluster=cluster.address)) as connected,
        pytest.raises(LostUnitError, match="--max-memory"),
    ):
        list(connected.executor.map(os._exit, [1]))
    while cluster.workers:
        cluster.kill_worker()
    monkeypatch.setattr("quantkit.execution.cluster.NO_WORKER_SECONDS", 0.1)
    with (
        pytest.raises(quantkit.QuantkitError, match="dask worker"),
        connect_cluster(ExecutionOptions(cluster=cluster.address)),
    ):
        pass


@pytest.mark.parametrize("listening", [False, True])
def test_a_scheduler_that_does_not_answer_is_a_clear_error(cli, monkeypatch, listening):
    monkeypatch.setattr("quantkit.execution.scheduler.CONNECT_SECONDS", 0.3)
    write_model("llama", "lm")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        outcome = cli("quantize", "lm", "--cluster", address)
    assert outcome.status == 3
    assert outcome.err.startswith(f"error: {address}: no Dask scheduler answered")
    assert outcome.err.count("\n") == 1


@pytest.mark.parametrize(
    "address", ["foo://127.0.0.1:1", "127.0.0.1", "127.0.0.1:x", "127.0.0.1:70000", "inproc://a/1/2"]
)
def test_what_is_no_address_is_refused(address):
    with (
        pytest.raises(quantkit.InputError, match="not a scheduler's address"),
        connect_cluster(ExecutionOptions(cluster=address)),
    ):
        pass
