"""These need CuPy and NVRTC, but no GPU."""

import re
import shutil
from pathlib import Path

import pytest

from quantkit.backends.cuda import compiler
from quantkit.base.errors import QuantkitError

SOURCES = sorted(path.stem for path in compiler.source_folder().glob("*.cu"))


@pytest.fixture(autouse=True)
def nvrtc():
    try:
        pytest.importorskip("cupy").cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        pytest.skip(f"NVRTC does not load: {error}")


@pytest.fixture
def sources(tmp_path, monkeypatch):
    folder = shutil.copytree(compiler.source_folder(), tmp_path / "sources")
    monkeypatch.setattr(compiler, "source_folder", lambda: folder)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))
    return folder


def launched(source):
    """The kernels of that file which the backend names in full."""
    code = "".join(path.read_text() for path in Path(compiler.__file__).parent.glob("*.py"))
    return set(re.findall(rf'"{source}\.(\w+)"', code))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("source", SOURCES)
def test_every_kernel_compiles(source, architecture):
    code = compiler.compile_source(source, architecture)
    kernels = {name.decode() for name in re.findall(rb"\.text\.(\w+)\0", code)}
    if source == "hopper" and architecture == "sm_80":
        assert not kernels
    else:
        assert kernels and launched(source) <= kernels


def test_machine_code_is_cached_until_it_is_damaged_or_a_header_changes(sources, tmp_path, monkeypatch):
    first = compiler.machine_code("packing", "sm_80")
    compiled, compile_source = [], compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda *target: compiled.append(target) or compile_source(*target))
    assert compiler.machine_code("packing", "sm_80") == first and not compiled
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert compiler.machine_code("packing", "sm_80") == first and len(compiled) == 1
    with (sources / "common.cuh").open("a") as header:
        header.write("// changed\n")
    compiler.machine_code("packing", "sm_80")
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written_is_done_without(sources, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert compiler.machine_code("packing", "sm_80").startswith(b"\x7fELF")


def test_a_compiler_error_is_one_line(sources):
    (sources / "broken.cu").write_text("void f() { missing(); }")
    with pytest.raises(QuantkitError, match=r'^broken.cu does not compile for sm_80: .*"missing" is undefined$'):
        compiler.compile_source("broken", "sm_80")
