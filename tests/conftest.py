import json
from dataclasses import dataclass

import pytest

from quantkit.backends import cuda
from quantkit.cli.app import run


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"The JSON holds a bare {name}"))

    def refused(self, *words):
        """Exit 2, and a last line of stderr that is an error naming each of `words`."""
        assert self.status == 2, self.err
        assert "Traceback" not in self.err
        message = self.err.strip().splitlines()[-1]
        assert message.startswith("error: ")
        for word in words:
            assert word in message
        return True


@pytest.fixture(autouse=True)
def own_float_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("QUANTKIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def gpu_only_where_marked(request, monkeypatch):
    if cuda.unavailable() is None and not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(cuda, "unavailable", lambda: "the test is not marked gpu")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return invoke
