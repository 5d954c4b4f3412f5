import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def test_trials_take_turns_and_the_warm_up_does_not_count(module):
    seconds = iter([100, 100, 1, 20, 9, 10, 2, 60])
    trials = dict.fromkeys(("ours", "theirs"), lambda: next(seconds))
    assert module("harness").interleave(trials, 3) == {"ours": 2, "theirs": 20}


def test_a_result_replaces_only_that_of_its_own_part_and_kernel_set(module, monkeypatch, tmp_path):
    main, page = module("__main__"), tmp_path / "page.md"
    page.write_text("Text.\n\n<!-- end of shapes -->\n")
    monkeypatch.setattr(main, "PAGE", page)
    for kernels, table in (("avx2", "old"), ("neondot", "other"), ("avx2", "new")):
        main.write("shapes", kernels, table)
    parts = ["Text.", "<!-- shapes on avx2 -->\nnew", "<!-- shapes on neondot -->\nother", "<!-- end of shapes -->\n"]
    assert page.read_text() == "\n\n".join(parts)


def test_every_part_imports_and_has_its_place_in_the_docs(module):
    main = module("__main__")
    for part in main.PARTS:
        assert callable(module(part).tables)
        assert f"<!-- end of {part} -->" in main.PAGE.read_text(encoding="utf-8")
