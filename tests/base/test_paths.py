from pathlib import Path

import pytest

from quantkit import InputError
from quantkit.base.paths import user_path


def test_a_tilde_is_a_home_only_where_there_is_one():
    assert user_path("~/a") == Path.home() / "a"
    assert user_path("~$job.toml") == Path("~$job.toml")


def test_what_can_name_no_file_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(InputError, match="loop of links"):
        user_path(tmp_path / "loop" / "report.json")
    with pytest.raises(InputError, match="cannot be a file's name"):
        user_path("a\0b")
