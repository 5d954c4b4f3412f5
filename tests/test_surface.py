"""surface.txt is what releases have promised: lines may be added or gain optional arguments, and never go.

`python tests/test_surface.py` prints today's.
"""

import importlib
import inspect
from pathlib import Path

import typer

from quantkit.cli.app import application

PACKAGES = ("quantkit", "quantkit.nn", "quantkit.architectures")
METHODS = {
    "Model": "generate encode predict",
    "QTensor": "quantize dequantize to to_bytes from_bytes reshape swapaxes transpose flip take broadcast_to",
    "GroupNorm": "vjp",
    "TransformerEncoder": "from_arrays seeded",
    "Weights": "linear conv embedding table_and_head layer_norm rms_norm group_norm array has shape",
    "Config": "count counts number flag choice get",
    **dict.fromkeys(("Report", "BatchReport", "Diagnosis", "SearchResult"), "to_dict"),
}
MADE_BY_US = ("Model", "Report", "BatchReport", "Diagnosis", "SearchResult", "Weights", "Config")


def arguments(function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty, default=p.default if " at 0x" not in repr(p.default) else ...)
        for p in signature.parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(bare))


def python_names():
    for package in map(importlib.import_module, PACKAGES):
        for name in sorted(package.__all__):
            value = getattr(package, name)
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            called = callable(value) and name not in MADE_BY_US and not is_error
            yield f"{package.__name__}.{name}{arguments(value) if called else ''}"
            for method in METHODS.get(name, "").split():
                yield f"{package.__name__}.{name}.{method}{arguments(getattr(value, method))}"


def flags():
    for name, command in typer.main.get_command(application()).commands.items():
        spellings = (flag for p in command.params for flag in (*p.opts, *p.secondary_opts) if flag.startswith("-"))
        yield name, sorted(spellings)


def surface():
    return [*python_names(), *(f"quantkit {name} {' '.join(spellings)}" for name, spellings in flags())]


def test_the_surface_is_the_listed_one():
    assert surface() == Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()


def test_the_manual_names_every_flag_and_function():
    docs = Path(__file__).parents[1] / "docs"
    commands = (docs / "commands.md").read_text(encoding="utf-8")
    unnamed = [
        flag for _, some in flags() for flag in some if f"`{flag}`" not in commands and f"`{flag} " not in commands
    ]
    assert unnamed == []
    pages = "".join((docs / f"{name}.md").read_text(encoding="utf-8") for name in ("python", "library", "nn-models"))
    names = [name for package in PACKAGES for name in importlib.import_module(package).__all__]
    assert [name for name in names if name not in pages] == ["__version__"]


if __name__ == "__main__":
    print(*surface(), sep="\n")
