import csv
import json
import warnings

import pytest

import quantkit
from support.reports import HOSTILE, quantized_pair, unknown_model
from support.tiny import write_model


@pytest.fixture(scope="package")
def rendered(tmp_path_factory):
    """A folder with NAME.json, .md, .xml and .html of real runs, whose users' names and texts look like markup."""
    home = tmp_path_factory.mktemp("rendered")

    def files(name):
        return [home / f"{name}.{end}" for end in ("json", "md", "xml", "html")]

    with (home / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], *([text] for text in HOSTILE), ["a bell \x07 rings"]])
    write_model("distilbert-classifier", home / "classifier")
    unknown_model(home / "odd.safetensors", HOSTILE)
    jobs = {
        "a": f'name = {json.dumps(HOSTILE[0])}\nmodel = "classifier"\ndata = "rows.csv"\n'
        '[[variants]]\nrequire = ["kl<=1"]\n'
        f'[[variants]]\nname = {json.dumps(HOSTILE[1])}\nrecipe = {{ bits = 4 }}\nrequire = ["kl<=1e-12"]\n',
        "b": 'model = "./<img src=x>"',
    }
    for name, text in jobs.items():
        (home / f"{name}.toml").write_text(text, encoding="utf-8")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", quantkit.QuantkitWarning)
        options = {"cache": False, "require": ["size_ratio<=1", "kl<=1e-12"]}
        quantkit.evaluate(quantkit.quantize(home / "odd.safetensors", home / "odd"), report=files("weights"), **options)
        rows = quantkit.quantize(home / "classifier", home / "rows")
        quantkit.evaluate(rows, data=home / "rows.csv", report=files("rows"), **options)
        quantkit.evaluate(quantized_pair(home / "lm"), window=32, limit=8, report=files("tokens"), cache=False)
        quantkit.evaluate(quantized_pair(home / "vit", "vit"), limit=4, report=files("images"), cache=False)
        texts, other = {"data": home / "rows.csv"}, quantkit.quantize(home / "classifier", home / HOSTILE[1], bits=4)
        quantkit.compare([rows, other], report=files("comparison"), require="kl<=1e-12", **texts)
        quantkit.evaluate(home / "lm/small", task="generation", report=files("answers"), cache=False, **texts)
        quantkit.batch(home, home / "out", report=files("batch"), cache=False)
    return home
