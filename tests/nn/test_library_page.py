import re
from pathlib import Path

from quantkit import nn

PAGE = (Path(__file__).parents[2] / "docs" / "library.md").read_text(encoding="utf-8")


def test_the_examples_run_and_their_assertions_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), {})
    assert (tmp_path / "encoder.safetensors").is_file()


def test_every_public_name_is_on_the_page():
    assert [name for name in nn.__all__ if not re.search(rf"`(nn\.)?{name}\b", PAGE)] == []
