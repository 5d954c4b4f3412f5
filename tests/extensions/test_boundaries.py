"""Families stay in architectures/, and bit widths in quant/ and the backends, so that one file can add either."""

import ast
from pathlib import Path

import pytest

import quantkit
from quantkit.architectures.registry import MODEL_TYPES

PACKAGE = Path(quantkit.__file__).parent
# GGUF's names for its kinds of tokenizer and its architectures, which are spelled as model types are.
FORMAT_VOCABULARY = {
    *(("formats/gguf/vocabulary.py", name) for name in ("llama", "gpt2", "bert")),
    *(("formats/gguf/tokenizer_files.py", name) for name in ("llama", "gpt2")),
    *(("formats/gguf/rotation.py", name) for name in ("llama", "qwen3")),
    ("formats/gguf/writer.py", "llama"),
}


def modules_outside(*folders):
    for path in sorted(PACKAGE.rglob("*.py")):
        relative = path.relative_to(PACKAGE)
        if relative.parts[0] not in folders:
            yield relative.as_posix(), ast.parse(path.read_text(encoding="utf-8"))


def named_model_types(tree):
    return {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)} & MODEL_TYPES.keys()


def is_bit_width(node):
    """A variable, attribute or key named `bits` or `*_bits`."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "get" and node.args:
        name = getattr(node.args[0], "value", None)
    elif isinstance(node, ast.Subscript):
        name = getattr(node.slice, "value", None)
    else:
        name = getattr(node, "id", None) or getattr(node, "attr", None)
    return isinstance(name, str) and name.rpartition("_")[2] == "bits"


def is_number(node):
    """A literal number, or a literal collection that holds one."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(is_number, node.elts))
    return isinstance(node, ast.Constant) and type(node.value) in (int, float)


def bit_width_tests(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
            if any(map(is_bit_width, operands)) and any(map(is_number, operands)):
                yield node.lineno
        elif isinstance(node, ast.Match) and is_bit_width(node.subject):
            yield node.lineno


def test_no_model_type_is_named_outside_architectures():
    found = {(file, name) for file, tree in modules_outside("architectures") for name in named_model_types(tree)}
    other_senses = {(file, "clip") for file, _ in found} | {
        ("data/preprocess/images.py", "siglip")
    }  # audio; a processor
    assert found - other_senses == FORMAT_VOCABULARY


def test_no_bit_width_is_compared_with_a_number_outside_quant_and_backends():
    assert [(file, line) for file, tree in modules_outside("quant", "backends") for line in bit_width_tests(tree)] == []


@pytest.mark.parametrize(
    "code", ["bits == 4", "8 > scheme.bits", "s.num_bits in (4, 8)", "keys['bits'] != 8", "keys.get('bits') == 4"]
)
def test_each_form_of_comparison_is_found(code):
    assert list(bit_width_tests(ast.parse(code))) == [1]
