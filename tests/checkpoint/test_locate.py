import errno
import json
import shutil

import numpy as np
import pytest

from quantkit import InputError, QuantkitError, QuantkitWarning
from quantkit.checkpoint import hub, locate, open_checkpoint
from support.files import shard, write_tensors
from support.tiny import write_model

ONES = np.ones((2, 2), np.float32)


@pytest.fixture
def model(tmp_path):
    return write_model("llama", tmp_path / "tiny")


def test_a_file_and_its_folder_are_one_model(model):
    assert locate(model) == locate(model / "model.safetensors")
    assert (locate(model).name, locate(model).folder) == ("tiny", model)


def test_a_single_file_is_named_by_its_stem_and_can_borrow_a_config(model, tmp_path):
    single = shutil.copy(model / "model.safetensors", tmp_path / "tuned.v2.safetensors")
    assert (locate(single).name, locate(single).folder) == ("tuned.v2", None)
    assert locate(single, config=model).folder == locate(single, config=model / "config.json").folder == model
    with pytest.raises(InputError, match=r"has a config\.json"):
        locate(single, config=tmp_path)


def test_the_config_is_found_beside_a_link_as_in_the_hub_cache(model, tmp_path):
    snapshot = shutil.copytree(model, tmp_path / "models--org--name" / "snapshots" / "abc")
    (snapshot / "model.safetensors").rename(tmp_path / "blob")
    (snapshot / "model.safetensors").symlink_to(tmp_path / "blob")
    (tmp_path / "model.safetensors").symlink_to(snapshot / "model.safetensors")
    for path in (snapshot / "model.safetensors", tmp_path / "model.safetensors"):
        assert (locate(path).name, locate(path).folder) == ("name", snapshot)


def test_a_local_path_wins_over_a_hub_id(tmp_path, monkeypatch):
    write_model("llama", tmp_path / "org" / "name")
    monkeypatch.chdir(tmp_path)
    assert locate("org/name").hub_id is None


def test_a_hub_id_records_its_commit(model, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "download", lambda *_, **__: shutil.copytree(model, tmp_path / "c0ffee"))
    location = locate("org/name", revision="v1")
    assert (location.name, location.hub_id, location.revision) == ("name", "org/name", "c0ffee")


def test_a_mistyped_file_is_not_looked_for_on_the_hub(model, monkeypatch):
    monkeypatch.chdir(model)
    with pytest.raises(InputError, match=r"no such file.*'model\.safetensors'"):
        locate("modle.safetensors")


def test_a_mistyped_folder_that_the_hub_lacks_names_its_nearest(tmp_path, monkeypatch):
    def absent(repository, revision, weights):
        raise InputError(f"{repository}: not on the hub.")

    monkeypatch.setattr(hub, "download", absent)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama-int8").mkdir()
    with pytest.raises(InputError, match=r"not on the hub\. Did you mean 'llama-int8'"):
        locate("lama-int8")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["pytorch_model.bin"], "pickle"),
        (["notes.txt"], "no safetensors"),
        (["a.safetensors", "b.safetensors"], "several"),
        (["model-00001-of-00002.safetensors"], "not their index"),
        (["adapter_model.bin", "adapter_config.json"], "pickle"),
    ],
)
def test_a_folder_without_one_model_is_refused(tmp_path, files, words):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=words):
        locate(tmp_path)


def test_lora_tensors_are_refused(tmp_path):
    with pytest.raises(InputError, match="holds LoRA tensors"):
        open_checkpoint(write_tensors(tmp_path / "a.safetensors", {"q_proj.lora_A.weight": ONES}))


def test_shards_have_the_content_of_one_file(model):
    whole = open_checkpoint(model).content_hash()
    index = shard(model, 3)
    assert open_checkpoint(model).content_hash() == open_checkpoint(index).content_hash(threads=2) == whole


@pytest.mark.parametrize("shards_remain", [True, False])
def test_one_file_wins_over_an_index_as_in_transformers(model, shards_remain):
    shard(model)
    for file in () if shards_remain else model.glob("model-*"):
        file.unlink()
    write_tensors(model / "model.safetensors", {"newer.weight": ONES})
    with pytest.warns(QuantkitWarning, match=r"both model\.safetensors and model\.safetensors\.index\.json"):
        assert list(open_checkpoint(model).tensors) == ["newer.weight"]


def test_the_weights_that_a_config_names_win_as_in_transformers(model):
    write_tensors(model / "ema.safetensors", {"ema.weight": ONES})
    (model / "config.json").write_text(json.dumps({"transformers_weights": "ema.safetensors"}))
    with pytest.warns(QuantkitWarning, match=r"only ema\.safetensors is read"):
        assert list(open_checkpoint(model).tensors) == ["ema.weight"]


@pytest.mark.parametrize("adapter", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_named_beside_its_base(model, adapter):
    (model / adapter).touch()
    (model / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "org/base"}))
    for named in (model, model / "model.safetensors"):
        with pytest.warns(QuantkitWarning, match=f"{adapter}: this adapter is not applied"):
            locate(named)


def test_one_shard_is_not_taken_for_the_model(model):
    shard(model)
    with pytest.raises(InputError, match="one shard"):
        open_checkpoint(model / "model-00001-of-00002.safetensors")


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("gone.safetensors", "is missing"),
        ("model-00002-of-00002.safetensors", "does not hold it"),
        ("copy.safetensors", "is in both"),
        ("../outside.safetensors", "outside"),
        ("/etc/outside.safetensors", "outside"),
        (7, "not a file name"),
        (None, "does not list"),
    ],
)
def test_a_wrong_index_is_refused(model, place, words):
    index = shard(model)
    weight_map = json.loads(index.read_text())["weight_map"]
    name = next(iter(weight_map))
    write_tensors(model / "copy.safetensors", {name: ONES})
    weight_map[name] = place
    index.write_text(json.dumps({"weight_map": {key: value for key, value in weight_map.items() if value}}))
    with pytest.raises(InputError, match=words):
        open_checkpoint(model)


def test_a_download_onto_a_full_disk_says_how_to_move_the_cache(monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.snapshot_download", full)
    with pytest.raises(QuantkitError, match="HF_HOME"):
        locate("org/name")
