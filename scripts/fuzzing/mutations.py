"""Damage to a file: to its bytes, or to the values in it, with checksums made good so that it reaches the parser."""

from __future__ import annotations

import contextlib
import io
import json
import re
import zipfile
from collections.abc import Callable
from random import Random
from typing import Any

import xxhash

from quantkit.checkpoint.format import BLANK_CHECKSUM, CHECKSUM_KEY, MANIFEST_KEY, with_header_checksum

Mutation = Callable[[bytes, Random], bytes]

_NUMBERS = (
    0,
    1,
    -1,
    2,
    3,
    4,
    7,
    33,
    127,
    255,
    256,
    2**15,
    2**16 - 1,
    2**24,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**63,
    10**30,
)
_TEXTS = ("", " ", "a", "\0", "\ud800", "../x", "\n", "*", "[", "nan", "0", "\xb2", "\u0130", "x" * 5000)
_VALUES: tuple[Any, ...] = (
    *_NUMBERS,
    *_TEXTS,
    *(None, True, False, 0.5, -0.0, 1e-320, 1e308, 10**400, float("nan"), float("inf")),
    *([], {}, [[]], [{}], [None], [0, 0], ["a", 1], {"a": 1}),
)
_PIECES = (
    *(bytes([mark]) for mark in b"\"'\t\n\r,;|\\ {}[]:=#.-%\0\xff\x81"),
    *(b'""', b"\r\n", b"\xef\xbb\xbf", b"\xff\xfe", b"\xe2\x80\xa8", b"\xf0\x9f\x98\x80", b"\\ud800", b"sep=;\n"),
    *(b"1e999", b"nan", b"null", b"9" * 5000, b"[" * 2000, b"label", b"text", b"{{", b"{%", b"**", b"\xd9\xa3"),
)


def of_bytes(data: bytes, random: Random) -> bytes:
    for _ in range(random.choice((1, 1, 1, 2, 3, 8))):
        at = random.randint(0, min(len(data), random.choice((64, 1000, len(data)))))
        size, width = random.choice((1, 1, 2, 4, 16, 200)), random.choice((1, 2, 4, 8))
        other = random.randint(0, len(data))
        inserted, removed = random.choice(
            (
                (bytes(byte ^ 1 << random.randrange(8) for byte in data[at : at + 1]), 1),
                (random.randbytes(size), size),
                ((random.choice(_NUMBERS) % 256**width).to_bytes(width, random.choice(("little", "big"))), width),
                (random.choice(_PIECES), 0),
                (random.choice(_PIECES), size),
                (data[other : other + size] * random.choice((1, 1, 300)), 0),
                (b"", size),
                (b"", random.choice((size, len(data)))),
            )
        )
        data = data[:at] + inserted + data[at + removed :]
    return data


def _changed(document: Any, random: Random) -> Any:
    """One value somewhere is replaced, removed or moved. Each level is as likely as the next to be the last."""
    if not (isinstance(document, dict | list) and document) or random.random() < 0.1:
        near = [document + 1, document - 1, 2 * document] * 8 if type(document) is int else []
        return random.choice([*_VALUES, *near, [document], str(document)[:99]])
    keys: list[Any] = list(document) if isinstance(document, dict) else list(range(len(document)))
    copy: Any = document.copy()
    key, action = random.choice(keys), random.random()
    if action < 0.1:
        del copy[key]
    else:
        copy[key] = copy[random.choice(keys)] if action < 0.2 else _changed(copy[key], random)
    return copy


def of_json(data: bytes, random: Random) -> bytes:
    with contextlib.suppress(ValueError, RecursionError):
        if random.random() < 0.9:
            return json.dumps(_changed(json.loads(data), random)).encode()
    return of_bytes(data, random)


def of_lines(data: bytes, random: Random) -> bytes:
    """For tables, JSON Lines and TOML: a line moves, or a value in one changes, or the encoding does."""
    lines, action = data.split(b"\n"), random.random()
    at = random.randrange(len(lines))
    if action < 0.35:
        return of_bytes(data, random)
    if action < 0.4:
        return data.decode(errors="replace").encode(
            random.choice(("utf-16", "utf-16-be", "cp1252", "utf-32")), "replace"
        )
    if action < 0.55:
        lines[at : at + 1] = random.choice(([], [lines[at], random.choice(lines)], [b"", lines[at]]))
    elif lines[at].startswith((b"{", b'["')):
        lines[at] = of_json(lines[at], random)
    else:
        cells = re.split(rb"([,;\t]| = )", lines[at])
        value = json.dumps(random.choice(_VALUES)).replace("NaN", "nan").replace("Infinity", "inf")
        cells[random.randrange(0, len(cells), 2)] = value.encode()
        lines[at] = b"".join(cells)
    return b"\n".join(lines)


def of_safetensors(data: bytes, random: Random) -> bytes:
    end = 8 + int.from_bytes(data[:8], "little")
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        header, action = json.loads(data[8:end]), random.random()
        metadata = header["__metadata__"]
        if MANIFEST_KEY in metadata:
            metadata[CHECKSUM_KEY] = BLANK_CHECKSUM
        if MANIFEST_KEY in metadata and action < 0.7:
            manifest = json.loads(metadata[MANIFEST_KEY])
            deep = {"tensors": _changed(manifest["tensors"], random)}
            metadata[MANIFEST_KEY] = json.dumps(manifest | deep if action < 0.45 else _changed(manifest, random))
        else:
            header = _changed(header, random)
        if action < 0.9:
            text = with_header_checksum(json.dumps(header, separators=(",", ":")).encode())
            return len(text).to_bytes(8, "little") + text + data[end:]
    return of_bytes(data, random)


def of_onnx(data: bytes, random: Random) -> bytes:
    """A node, a tensor or a declared type changes, or else some bytes do."""
    import onnx

    with contextlib.suppress(Exception):  # An earlier mutation may have left it no model, or nothing to choose from.
        if random.random() < 0.85:
            model = onnx.ModelProto.FromString(data)
            _change_graph(model, random)
            return bytes(model.SerializeToString())
    return of_bytes(data, random)


def _change_graph(model: Any, random: Random) -> None:
    import onnx

    graph, number = model.graph, random.choice((0, 1, 1, 2, 2, 3, 4, 7, -1, -2, 64, 2**31, -(2**40)))
    node, other, tensor = random.choice(graph.node), random.choice(graph.node), random.choice(graph.initializer)
    end = random.choice([*graph.input, *graph.output])
    value = random.choice([*other.output, *other.input, tensor.name, end.name, ""])
    schema = onnx.defs.get_schema(node.op_type)
    changes: list[Callable[[], object]] = [
        lambda: setattr(node, "op_type", other.op_type),
        lambda: node.input.__setitem__(random.randrange(len(node.input)), value),
        lambda: node.input.append(value),
        lambda: node.input.pop(),
        lambda: node.output.__setitem__(random.randrange(len(node.output)), value),
        lambda: node.attribute.pop(random.randrange(len(node.attribute))),
        lambda: node.attribute.append(random.choice(other.attribute)),
        lambda: node.attribute.append(onnx.helper.make_attribute(random.choice([*schema.attributes]), number)),
        lambda: setattr(random.choice(node.attribute), "i", number),
        lambda: (sizes := random.choice(node.attribute).ints).__setitem__(random.randrange(len(sizes)), number),
        lambda: random.choice(node.attribute).ints.append(number),
        lambda: graph.node.remove(node),
        lambda: random.shuffle(tensor.dims),
        lambda: tensor.dims.__setitem__(random.randrange(len(tensor.dims)), number),
        lambda: tensor.dims.insert(random.randint(0, len(tensor.dims)), 1),
        lambda: setattr(tensor, "data_type", random.randrange(18)),
        lambda: setattr(tensor, "raw_data", random.randbytes(len(tensor.raw_data))),
        lambda: tensor.external_data.add(key=random.choice(("location", "offset", "length")), value=str(number)),
        lambda: setattr(end, "name", value),
        lambda: graph.output.add(name=value),
        lambda: setattr(end.type.tensor_type, "elem_type", random.randrange(18)),
        lambda: end.type.tensor_type.ClearField("shape"),
        lambda: setattr(random.choice(end.type.tensor_type.shape.dim), "dim_value", number),
        lambda: setattr(model.opset_import[0], "version", random.randrange(30)),
    ]
    random.choice(changes)()


def of_qtensor(data: bytes, random: Random) -> bytes:
    body, end = data[:-8], 8 + int.from_bytes(data[6:8], "little")
    if random.random() < 0.6:
        header = of_json(body[8:end], random)[: 2**16 - 1]
        body = body[:6] + len(header).to_bytes(2, "little") + header + body[end:]
    else:
        body = of_bytes(body, random)
    return body + xxhash.xxh3_64_digest(body)


def of_archive(data: bytes, random: Random) -> bytes:
    with contextlib.suppress(Exception):  # An earlier mutation may have left it no archive.
        if random.random() < 0.7:
            source, changed = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO()
            chosen = random.choice(source.namelist())
            with zipfile.ZipFile(changed, "w") as archive:
                for name in source.namelist():
                    member = source.read(name)
                    archive.writestr(zipfile.ZipInfo(name), _of_array(member, random) if name == chosen else member)
            return changed.getvalue()
    return of_bytes(data, random)


def _of_array(data: bytes, random: Random) -> bytes:
    pattern, choices = random.choice(
        (
            (rb"'[<|]\w\d+'", (b"'|O'", b"'>f8'", b"'<f2'", b"'<U1'", b"'<u8'", b"'|b1'", b"'<c8'", b"[('a','i1')]")),
            (rb"\([\d, ]*\)", (b"()", b"(0,)", b"(3,)", b"(3,1)", b"(3,2,2)", b"(3,-1)", b"(3,10000000000)")),
            (rb"False", (b"True",)),
            (None, ()),
        )
    )
    if pattern is None:
        return of_bytes(data, random)
    return re.sub(pattern, random.choice(choices), data[:127], count=1).ljust(127)[:127] + data[127:]
