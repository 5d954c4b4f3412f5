import contextlib
import errno
import itertools
import os
import subprocess
import sys

import pytest

from quantkit import InputError, QuantkitError
from quantkit.base import atomic
from support.files import contents
from support.kills import at_each_step, left_by_kills, plant, tree

needs_locks = pytest.mark.skipif(sys.platform == "win32", reason="a dead run's workspace is told by its flock")


def fill(output, **files):
    with atomic.staged_folder(output) as staged:
        for name, text in files.items():
            (staged / name).write_text(text)


@pytest.fixture(params=["linux", "darwin"])
def output(request, tmp_path, monkeypatch):
    """An earlier output, to be replaced in one step or in two."""
    monkeypatch.setattr(sys, "platform", request.param)
    fill(tmp_path / "out", **{"w.safetensors": "old", "stale.json": "old"})
    return tmp_path / "out"


def test_replacing_drops_our_old_files_and_keeps_the_users(output):
    for name in ("notes.md", "w-00001-of-00002.safetensors", "w.safetensors.index.json"):
        (output / name).write_text("added")
    fill(output, **{"w.safetensors": "new"})
    assert set(contents(output)) == {"w.safetensors", "notes.md", atomic.LISTING}
    assert (output / "w.safetensors").read_text() == "new"
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError(errno.ENOSPC, "No space"), QuantkitError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failure_leaves_the_old_output_and_no_litter(output, fault, raised):
    before = contents(output.parent)
    with pytest.raises(raised), atomic.staged_folder(output) as staged:
        (staged / "w.safetensors").write_text("half")
        raise fault
    assert contents(output.parent) == before


def next_run(output):
    with atomic.workspace(output):
        pass


def assert_every_kill_is_cleared_up(output, write, scratch):
    old = tree(output.parent)
    states = left_by_kills(output.parent, write)
    new = tree(output.parent)
    assert old != new
    assert len(states) > 6
    for number, state in enumerate(states):
        folder = plant(scratch / str(number), state)
        next_run(folder / output.name)
        assert tree(folder) in (old, new), list(state)


@needs_locks
def test_a_kill_at_any_step_leaves_the_old_folder_or_the_new_and_is_cleared_up(output, tmp_path_factory):
    (output / "notes.md").write_text("added")
    scratch = tmp_path_factory.mktemp("kills")
    assert_every_kill_is_cleared_up(output, lambda: fill(output, a="new", b="new"), scratch)


@needs_locks
def test_a_kill_at_any_step_leaves_the_old_file_or_the_new_and_is_cleared_up(tmp_path):
    output = plant(tmp_path / "place", {"out.gguf": b"old"}) / "out.gguf"
    assert_every_kill_is_cleared_up(output, lambda: atomic.write_text(output, "new"), tmp_path)


@needs_locks
def test_a_kill_while_clearing_up_is_cleared_up_too(output, tmp_path_factory):
    scratch, old = tmp_path_factory.mktemp("kills"), tree(output.parent)
    fullest = max(left_by_kills(output.parent, lambda: fill(output, a="new")), key=len)
    place = plant(scratch / "first", fullest)
    for number, state in enumerate(left_by_kills(place, lambda: next_run(place / "out"))):
        folder = plant(scratch / str(number), state)
        next_run(folder / "out")
        assert tree(folder) == old, list(state)


@needs_locks
def test_half_of_an_old_output_is_never_put_back(output, tmp_path_factory):
    scratch, old = tmp_path_factory.mktemp("kills"), tree(output.parent)
    for number, state in enumerate(left_by_kills(output.parent, lambda: fill(output, a="new"))):
        folder = plant(scratch / str(number), {name: data for name, data in state.items() if name.startswith(".")})
        next_run(folder / "out")  # which the user has deleted since the kill
        assert tree(folder) in ({}, old), list(state)


@needs_locks
def test_a_run_that_is_refused_still_puts_back_what_a_real_kill_left(tmp_path):
    output = tmp_path / "out"
    fill(output, a="old")
    before = tree(tmp_path)
    script = f"""
import os, pathlib
from quantkit.base import atomic
output = pathlib.Path({str(output)!r})
with atomic.staged_folder(output) as staged:
    (staged / "a").write_text("half")
    output.rename(staged.with_name("old"))
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    with pytest.raises(InputError, match="--force"):
        atomic.check_output(output, [], force=False)
    assert tree(tmp_path) == before


@needs_locks
def test_another_run_may_start_at_any_step(tmp_path):
    def write():
        with atomic.workspace(tmp_path / "out") as work:
            (work / "part").write_text("whole")
            assert (work / "part").read_text() == "whole"

    for moment in itertools.count():
        steps = itertools.count()
        at_each_step(write, lambda steps=steps, moment=moment: next(steps) == moment and next_run(tmp_path / "out"))
        assert tree(tmp_path) == {}
        if next(steps) <= moment:
            break


def test_a_folder_that_only_looks_like_a_workspace_is_kept(tmp_path):
    before = {".out.quantkit-partial-mine": None, ".out.quantkit-partial-mine/notes": b"kept"}
    next_run(plant(tmp_path / "place", before) / "out")
    assert tree(tmp_path / "place") == before


def test_a_running_writers_workspace_is_left_alone(tmp_path):
    with atomic.staged_folder(tmp_path / "out") as staged:
        fill(tmp_path / "out", a="first")
        (staged / "a").write_text("second")
    assert (tmp_path / "out" / "a").read_text() == "second"


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    atomic.write_text(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "text"


def test_an_output_is_as_readable_as_any_new_folder(tmp_path):
    fill(tmp_path / "out", a="")
    (tmp_path / "usual").mkdir()
    assert (tmp_path / "out").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_only_our_own_output_is_replaced_and_only_with_force(tmp_path):
    fill(tmp_path / "ours", a="")
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    atomic.check_output(tmp_path / "ours", [], force=True)
    atomic.check_output(tmp_path / "empty", [], force=False)
    for path, force, words in [
        (tmp_path / "ours", False, "--force"),
        (tmp_path, True, "not quantkit's own"),
        (tmp_path / "file", True, "not quantkit's own"),
        (tmp_path / "file" / "below", True, "not a folder"),
    ]:
        with pytest.raises(InputError, match=words):
            atomic.check_output(path, [], force)


def test_a_folder_that_cannot_be_swapped_is_refused(tmp_path, monkeypatch):
    for name in ("here", "volume"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setattr(os.path, "ismount", lambda path: path.name == "volume")
    for name in ("here", "volume"):
        with pytest.raises(InputError, match="a new folder inside"):
            atomic.check_output(tmp_path / name, [], force=True)
        atomic.check_output(tmp_path / name / "new", [], force=False)


def test_the_input_is_refused_by_any_spelling(tmp_path):
    fill(tmp_path / "ours", a="")
    source = tmp_path / "ours" / "a"
    (tmp_path / "link").symlink_to(tmp_path / "ours")
    os.link(source, tmp_path / "hard")
    for output in (source, tmp_path / "ours", tmp_path / "link", tmp_path / "hard", tmp_path / "link" / ".." / "ours"):
        with pytest.raises(InputError, match="is the input"):
            atomic.check_output(output, [source], True, lambda path: True)


@pytest.mark.parametrize("inner", [contextlib.nullcontext, atomic.staged_file])
def test_a_full_temporary_folder_says_how_to_move_it(inner):
    with pytest.raises(QuantkitError, match="TMPDIR"), atomic.temporary_folder() as folder, inner(folder / "file"):
        raise OSError(errno.ENOSPC, "No space")
    assert not folder.exists()
