"""Each parser, with sound files to start from."""

from __future__ import annotations

import io
import json
import wave
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from PIL import Image

import quantkit
from fuzzing import mutations, other_tools, tasks
from fuzzing.target import Target, existing, written
from quantkit.architectures import Traits
from quantkit.data import DataOptions, open_samples
from quantkit.evaluation import gate
from quantkit.evaluation.baseline import Baseline
from quantkit.evaluation.intervals import Estimate
from quantkit.formats.gguf.container import read_container
from quantkit.quant.recipe import resolve_recipe
from quantkit.workflows.jobs import read_jobs
from support import onnx_graphs, tiny, tiny_tokenizers
from support.tiny_variants import variant_inputs

_SMALL = {"num_hidden_layers": 1}
_CONFIGS = ("config.json", "generation_config.json")
_CLASSIFIER = Traits("text-classification", vocabulary=320, max_tokens=128, labels=("negative", "positive"))
_CAUSAL = Traits("causal-lm", vocabulary=320, max_tokens=128)
_IMAGES = Traits("image-classification", ("pixel_values",), labels=("cat", "dog"))
_TURNS = [{"role": "user", "content": "Is it good?"}, {"role": "assistant", "content": "It is not bad."}]
_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
_TABLES = {
    "a.csv": 'id,text,label\n1,"good, ""very""\ngood",1\n2,caf\xe9 is bad,negative\n3,so so,\n',
    "b.csv": "Scores\n\nA man sings;A man is singing;4,5\nA dog runs;It is raining;0\nWe go;We leave;3,2\n",
    "c.tsv": 'sentence\tlabel\n"it is good\t1\nit is bad"\t0\n',
    "d.jsonl": '{"text": "it is good", "label": 1}\n{"text": ["it", "is"], "label": [0, 1]}\n"plain"\n',
    "e.json": json.dumps({"data": [{"premise": "a b", "hypothesis": "c d", "label": "positive"}] * 2}),
    "h.json": '{"text": ["a b", "c d"], "label": {"0": 1, "1": -1}}',
    "f.txt": "The first line of it.\n\nAnd the second.\n",
    "i.txt": "-DOCSTART- O\n\nWe O\ngo O\n\nAnn B-PER\nis O\n",
    "j.conllu": "# text = We go\n1-2\tWe\t_\n1\tW\tX\n2\te\tX\n3\tgo\tVERB\n",
    "d.csv": "text,negative,positive\nit is good,0,1\nit is bad,TRUE,\n",
    "g.json": json.dumps(
        [{"instruction": "a b", "input": "c", "output": "d e", "system": "f", "history": [["g", "h"]]}]
    ),
    "g-calls.jsonl": json.dumps({"messages": [_TURNS[0], _CALL, _TURNS[1]], "tools": '[{"name": "f"}]'}),
    "g-pairs.jsonl": json.dumps({"prompt": _TURNS[:1], "chosen": _TURNS[1:], "rejected": _TURNS[1:]}),
    "g-segments.jsonl": json.dumps({"segments": [{"label": False, "text": "it is"}, {"label": True, "text": " good"}]}),
    "g.jsonl": 2 * (json.dumps({"messages": _TURNS * 2, "tools": [{"name": "f"}]}) + "\n"),
}


def _read(model: Path, traits: Traits, data: Path | None, **options: Any) -> None:
    list(islice(open_samples(model, traits, DataOptions(data, **options)), 20))


def _call(folder: Path) -> np.ndarray:
    model = quantkit.load(folder, threads=1)
    shapes = {"pixel_values": (1, 3, 32, 32), "input_values": (1, 1600)}
    shape = shapes.get(model.network.traits.inputs[0])
    return model(np.ones(shape, np.float32) if shape else [[5, 6, 7]])


def quantized(folder: Path) -> Target:
    model = tiny.write_model("llama", folder / "float", **_SMALL)
    recipes: list[dict[str, Any]] = [{}, {"bits": 4, "affine": True}, {"preset": "fast", "limit": 1}]
    recipes += [{"scheme": scheme, "preset": "plain"} for scheme in ("Q5_1", "FP8", "NVFP4")]
    outputs = [quantkit.quantize(model, folder / str(n), threads=1, **recipe) for n, recipe in enumerate(recipes)]
    seeds = existing(*(output / "quantized.safetensors" for output in outputs))
    return Target(seeds, lambda path: (quantkit.inspect(path), _call(path.parent)), mutations.of_safetensors)


def safetensors(folder: Path) -> Target:
    seeds = existing(tiny.write_model("llama", folder, **_SMALL) / "model.safetensors")
    return Target(seeds, lambda path: (quantkit.inspect(path), _call(folder)), mutations.of_safetensors)


def config(folder: Path) -> Target:
    kinds = ("qwen3", "gpt2", "bert-embeddings", "distilbert-classifier", "vit", "resnet", "resnet-timm", "wav2vec2")
    models = [tiny.write_model(kind, folder / kind) for kind in kinds]
    seeds = existing(*(path for model in models for path in model.rglob("config.json")), models[2] / "modules.json")
    return Target(seeds, lambda path: _call(folder / path.relative_to(folder).parts[0]))


def families(folder: Path) -> Target:
    """The configs with the most settings: experts, the delta net, wrappers, encoder-decoders and two towers."""
    kinds = ("gemma4_text", "gpt_oss", "granitemoe", "qwen3_5_moe_text", "phi3", "llava", "modernbert-masked-lm", "t5")
    models = [tiny.write_model(kind, folder / kind) for kind in (*kinds, "bart", "whisper", "clip", "dinov2")]
    seeds = existing(
        *(path for model in models for path in sorted(model.glob("*config.json")) if path.name in _CONFIGS)
    )

    def run(path: Path) -> None:
        model = quantkit.load(path.parent, threads=1)
        model(**variant_inputs(path.parent.name))

    return Target(seeds, run)


def qtensor(folder: Path) -> Target:
    values = np.linspace(-1, 2, 120, dtype=np.float32).reshape(3, 40)
    schemes = [
        quantkit.Scheme(granularity="tensor"),
        quantkit.Scheme(granularity="block", bits=4, affine=True, scale_dtype="f16"),
    ]
    seeds = {folder / str(n): quantkit.QTensor.quantize(values, scheme).to_bytes() for n, scheme in enumerate(schemes)}
    return Target(seeds, lambda path: quantkit.QTensor.from_bytes(path.read_bytes()).dequantize(), mutations.of_qtensor)


def gguf(folder: Path) -> Target:
    model = quantkit.quantize(tiny.write_model("llama", folder / "float", **_SMALL), folder / "int8", threads=1)
    quantkit.export_model(model, format="gguf", output=folder / "a.gguf")
    return Target(existing(folder / "a.gguf"), read_container, mutations.of_bytes)


def onnx(folder: Path) -> Target:
    """A float graph is imported, run, quantized and exported."""
    files = [make(folder / f"{kind}.onnx") for kind, make in onnx_graphs.MODELS.items()]

    def run(path: Path) -> None:
        small = quantkit.quantize(path, folder / "small.safetensors", force=True, threads=1)
        quantkit.load(small, threads=1)(**onnx_graphs.samples(path.stem, 2))
        quantkit.export_model(small, format="onnx", output=folder / "export.onnx", force=True, threads=1)

    return Target(existing(*files), run, mutations.of_onnx)


def recipe(folder: Path) -> Target:
    rules = 'bits = 4\nexclude = ["lm_head"]\n[[rules]]\nmatch = "*.mlp.*"\nrole = ["linear"]\nblock_size = 64\n'
    seeds = written(folder, {"a.toml": rules, "b.toml": resolve_recipe("accurate").to_toml()})
    return Target(seeds, lambda path: resolve_recipe(recipe=path).to_toml())


def job(folder: Path) -> Target:
    tiny.write_model("llama", folder / "model", **_SMALL)
    (folder / "a.txt").write_text(_TABLES["f.txt"])
    first = (
        'model = "model"\nname = "a"\ndata = "a.txt"\nlimit = 8\nrequire = ["kl<=0.005"]\npresets = ["plain", "fast"]\n'
    )
    second = 'model = "org/name"\nrevision = "main"\n[calibrate]\ndata = "a.txt"\n[[variants]]\nrecipe = { bits = 4 }\n'
    return Target(written(folder, {"a.toml": first, "b.toml": second}), read_jobs)


def requirement(folder: Path) -> Target:
    estimates = dict.fromkeys(("kl", "top1_agreement", "quantized.bytes"), Estimate(0.004, 0.003, 0.006, True))

    def run(path: Path) -> None:
        for each in gate.parse_requirements(path.read_bytes().decode(errors="surrogateescape"), estimates):
            gate.judge(each, estimates, 8)

    texts = {"a": "kl.high<=5e-3", "b": "top1_agreement >= 95%", "c": "quantized.bytes<1000"}
    return Target(written(folder, texts), run, mutations.of_bytes)


def baseline(folder: Path) -> Target:
    model = quantkit.quantize(tiny.write_model("bert-classifier", folder / "float", **_SMALL), folder / "int8")
    report = quantkit.evaluate(model, limit=8, threads=1, cache=False)
    seeds = written(folder, {"a.json": json.dumps(report.to_dict())})
    return Target(seeds, lambda path: (Baseline.read(path).checks(report), Baseline.read(path).to_dict()))


def table(folder: Path) -> Target:
    encoder, decoder = tiny.write_model("bert", folder / "bert"), tiny.write_model("qwen2", folder / "qwen2")
    several = Traits("text-classification", vocabulary=320, labels=_CLASSIFIER.labels, multi_label=True)
    readers = {"b": (encoder, Traits("embeddings")), "d": (encoder, several), "g": (decoder, _CAUSAL)}
    seeds = written(folder, _TABLES | {f"g-{name}": _TABLES[name] for name in ("a.csv", "f.txt")})
    return Target(seeds, lambda path: _read(*readers.get(path.name[0], (encoder, _CLASSIFIER)), path))


def arrow(folder: Path) -> Target:
    import pyarrow
    from pyarrow import feather, parquet

    model = tiny.write_model("qwen2", folder)
    rows = pyarrow.Table.from_pylist([{"messages": _TURNS, "label": 1}] * 3)
    parquet.write_table(rows, folder / "a.parquet")
    feather.write_feather(rows, folder / "a.feather", "uncompressed")
    with pyarrow.ipc.new_stream(str(folder / "a.arrow"), rows.schema) as writer:
        writer.write_table(rows)
    return Target(existing(*sorted(folder.glob("a.*"))), lambda path: _read(model, _CAUSAL, path), mutations.of_bytes)


def labels(folder: Path) -> Target:
    model = tiny.write_model("bert", folder)
    (folder / "rows.csv").write_text("text,label\nit is good,1\nit is bad,bad\n")
    files = {"a.txt": "bad\ngood\n", "b.json": '{"0": ["n1", "bad"], "1": "good"}', "c.json": '{"bad": 0, "good": 1}'}
    files["d.txt"] = "bad=negative\n1=0\n"
    return Target(written(folder, files), lambda path: _read(model, _CLASSIFIER, folder / "rows.csv", labels=path))


def preprocessing(folder: Path) -> Target:
    """The files of a model that say how its inputs are made."""
    kinds = ("qwen2", "bert-embeddings", "roberta-masked-lm", "vit", "resnet", "resnet-timm", "wav2vec2")
    traits = {kind: quantkit.load(tiny.write_model(kind, folder / kind)).network.traits for kind in kinds}
    (chat := folder / "chat.jsonl").write_text(_TABLES["g.jsonl"])
    names = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "sentence_bert_config.json")
    files = [path for name in names for path in sorted(folder.glob(f"*/{name}"))]
    (template := folder / "qwen2" / "chat_template.jinja").write_text(tiny_tokenizers.CHAT_TEMPLATE)

    def run(path: Path) -> None:
        _read(path.parent, traits[path.parent.name], chat if path.parent == template.parent else None, limit=1)

    return Target(existing(*files, template, folder / "resnet-timm" / "config.json"), run)


def image(folder: Path) -> Target:
    model, exif = tiny.write_model("vit", folder), Image.Exif()
    exif[0x0112] = 6  # turned on its side
    picture = Image.linear_gradient("L").resize((12, 9))
    for name, mode in {
        "a.jpg": "CMYK",
        "b.png": "RGBA",
        "c.gif": "P",
        "d.tif": "I",
        "e.bmp": "1",
        "f.webp": "RGB",
    }.items():
        picture.convert(mode).save(folder / name, exif=exif)
    (folder / "g.csv").write_text("image,label\na.jpg,cat\n./B.png,1\n")
    return Target(existing(*sorted(folder.glob("?.*"))), lambda path: _read(model, _IMAGES, path), mutations.of_bytes)


def audio(folder: Path) -> Target:
    seeds = {}
    for channels, width, rate in ((1, 2, 16_000), (2, 3, 8000), (1, 1, 11_025)):
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((channels, width, rate, 0, "NONE", ""))
            sound.writeframes(Random(0).randbytes(600 * channels * width))
        seeds[folder / f"{rate}.wav"] = file.getvalue()
    return Target(seeds, lambda path: _read(folder, Traits("speech-ctc", ("input_values",)), path), mutations.of_bytes)


def arrays(folder: Path) -> Target:
    ids = np.arange(12).reshape(3, 4)
    np.savez(folder / "a.npz", input_ids=ids, attention_mask=ids > 0, labels=ids)
    np.savez(folder / "b.npz", input_ids=ids, attention_mask=ids > 0, labels=[0, 1, 1])
    np.savez_compressed(folder / "c.npz", pixel_values=np.ones((3, 3, 2, 2)), label=["cat", "dog", "cat"])
    traits = {"a": _CAUSAL, "b": _CLASSIFIER, "c": _IMAGES}
    seeds = existing(*sorted(folder.glob("*.npz")))
    return Target(seeds, lambda path: _read(folder, traits[path.stem], path), mutations.of_archive)


TARGETS = {
    make.__name__: make
    for make in (
        *(quantized, safetensors, config, qtensor, gguf, onnx, recipe, job, requirement, baseline),
        *(families, other_tools.gguf_model, other_tools.quantization_config, other_tools.adapter),
        *(tasks.task_data, tasks.tool_calls),
        *(table, arrow, labels, preprocessing, image, audio, arrays),
    )
}
