import runpy
import sys
from pathlib import Path
from random import Random

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="The fuzzer needs a CPU timer")


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "fuzz.py"))


@pytest.mark.filterwarnings("ignore")
def test_a_short_seeded_run_finds_nothing(script, tmp_path):
    for name, make in script["TARGETS"].items():
        (tmp_path / name).mkdir()
        count, refused, findings = script["fuzz"](make(tmp_path / name), Random(0), float("inf"), 60, tmp_path)
        assert not findings, f"{name}: {findings[0]}"
        assert count == 60 and (refused > 0) == (name != "tool_calls")


def test_a_parser_that_trusts_its_input_is_found_out(script, tmp_path):
    target = script["Target"]({tmp_path / "a.txt": b"1,2\n"}, lambda path: int(path.read_bytes().split(b",")[1]))
    _, _, findings = script["fuzz"](target, Random(0), float("inf"), 50, tmp_path / "kept")
    assert any("ValueError" in finding for finding in findings)
    assert len(list((tmp_path / "kept").iterdir())) == len(findings)
