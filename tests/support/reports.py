"""Tiny models that are ready to evaluate, and the published schema of what comes out."""

import functools
import json
from importlib.resources import files

import jsonschema
import numpy as np

import quantkit
from quantkit.report.jobs import kind_of
from support.files import write_tensors
from support.tiny import write_model

QUICK = ("--window", 32, "--limit", 12)
HOSTILE = ("<script>alert(1)</script>", "[red]x|y", "`a` **b** [c](d) @e \\| &lt;")


@functools.cache
def _validator():
    schema = json.loads(files("quantkit.report").joinpath("report.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def valid(document):
    """The document, which must fit the schema and have no key that the schema leaves out."""
    _validator().validate(document)
    described = _validator().schema["$defs"][kind_of(document)]["properties"]
    assert document.keys() == described.keys()
    assert document.get("data", {}).keys() <= _validator().schema["$defs"]["data"]["properties"].keys()
    return document


def quantized_pair(folder, kind="llama", **options):
    """Writes `folder`/float and `folder`/small, and returns the latter."""
    return quantkit.quantize(write_model(kind, folder / "float"), folder / "small", **options)


def unknown_model(file, names):
    generator = np.random.default_rng(0)
    return write_tensors(file, {f"{name}.weight": generator.normal(size=(8, 64)).astype(np.float32) for name in names})
