"""What a URL may stand for."""

import json
import pickle
import sys
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch

from cisternfs.tensors import load_tensors, open_tensors
from filesystem_api import ObjectChangedError

INDEX = "model.safetensors.index.json"


def put_shards(bucket, model, count=3, folder="m/"):
    weight_map = {
        name: f"model-{n % count + 1:05}-of-{count:05}.safetensors" for n, name in enumerate(model)
    }
    for shard in set(weight_map.values()):
        bucket.safetensors(
            folder + shard, {n: t for n, t in model.items() if weight_map[n] == shard}
        )
    bucket.put(folder + INDEX, json.dumps({"weight_map": weight_map}).encode())
    bucket.put(folder + "config.json", b"{}")
    return weight_map


@pytest.mark.parametrize("path", ["m", "m/", f"m/{INDEX}", "m/*.safetensors", "m/model-0000?-*"])
def test_folder_index_and_glob_give_the_whole_model(bucket, model, assert_same, path):
    put_shards(bucket, model)
    assert_same(load_tensors(bucket.url(path)), model)


def test_a_model_may_be_at_the_top_of_a_bucket(bucket, model, assert_same):
    put_shards(bucket, model, folder="")
    for scheme in ("gs", "gcs", "cistern"):
        assert_same(load_tensors(f"{scheme}://{bucket.name}"), model)


def test_a_list_may_mix_stores_and_formats(bucket, tmp_path):
    np.save(tmp_path / "local.npy", np.arange(3))
    remote = bucket.safetensors("m.safetensors", {"remote": torch.ones(2)})
    assert list(load_tensors([tmp_path / "local.npy", remote])) == ["local", "remote"]
    with pytest.raises(ValueError, match="'remote' is in both"):
        load_tensors([remote, remote])
    with pytest.raises(ValueError, match="empty"):
        load_tensors([])


def test_local_folders_load_by_relative_path_and_from_home(tmp_path, monkeypatch, model):
    (tmp_path / "my model").mkdir()
    safetensors.torch.save_file(model, tmp_path / "my model" / "model.safetensors")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for path in ("my model", "./my model/", "~/my model", "my*/*", (tmp_path / "my model")):
        assert open_tensors(path).keys() == model.keys()


def test_all_shards_download_at_once(bucket):
    put_shards(bucket, {f"t{n}": torch.ones(1 << 16) for n in range(8)}, 8)
    bucket.emulator.inject("download", "stall-for-0.5s", after=9, forever=True)
    load_tensors(bucket.url(f"m/{INDEX}"))
    counters = bucket.emulator.counters()
    assert counters.requests == 17
    assert counters.peak_concurrency == 8


def test_names_leave_other_shards_unopened(bucket, model):
    weight_map = put_shards(bucket, model)
    assert list(load_tensors(bucket.url(f"m/{INDEX}"), names="scale")) == ["scale"]
    assert {r.name for r in bucket.emulator.log()} == {f"m/{INDEX}", f"m/{weight_map['scale']}"}


def test_a_literal_name_wins_over_its_meaning_as_a_glob(bucket):
    url = bucket.safetensors("x[1].safetensors", {"literal": torch.ones(1)})
    bucket.safetensors("x1.safetensors", {"matched": torch.ones(1)})
    assert list(load_tensors(url)) == ["literal"]


def test_a_folder_is_read_in_the_order_of_preference_of_transformers(tmp_path):
    def expect(name):
        assert list(open_tensors(tmp_path)) == [name]

    torch.save({"optimizer": torch.ones(1)}, tmp_path / "optimizer.pt")
    torch.save({"arguments": torch.ones(1)}, tmp_path / "training_args.bin")
    torch.save({"pickled": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    expect("pickled")
    safetensors.torch.save_file({"shard": torch.ones(1)}, tmp_path / "a.safetensors")
    (tmp_path / "._a.safetensors").write_bytes(b"macOS leaves these")
    expect("shard")
    safetensors.torch.save_file({"indexed": torch.ones(1)}, tmp_path / "b.safetensors")
    index = json.dumps({"weight_map": {"indexed": "b.safetensors"}}, indent=1)
    (tmp_path / INDEX).write_text(index, encoding="utf-8-sig", newline="\r\n")
    expect("indexed")
    safetensors.torch.save_file({"single": torch.ones(1)}, tmp_path / "model.safetensors")
    expect("single")


def test_an_index_may_name_torch_files(bucket, assert_same):
    tensors = {"a": torch.ones(2), "b": torch.zeros(3)}
    for name, tensor in tensors.items():
        bucket.written(f"m/{name}.bin", lambda f, part={name: tensor}: torch.save(part, f))
    index = {"weight_map": {name: f"{name}.bin" for name in tensors}}
    bucket.put("m/pytorch_model.bin.index.json", json.dumps(index).encode())
    assert_same(load_tensors(bucket.url("m")), tensors)


@pytest.mark.parametrize("path", ["none", "none/", "none.safetensors", "none/*.npy", "docs"])
def test_nothing_to_load_is_not_found_and_names_the_url(bucket, path):
    bucket.put("docs/README.md", b"hello")
    with pytest.raises(FileNotFoundError) as caught:
        load_tensors(bucket.url(path))
    assert bucket.url(path) in str(caught.value)


def test_missing_shards_are_noticed_with_or_without_an_index(bucket, model):
    for folder, gone in (("a/", []), ("b/", [INDEX])):
        put_shards(bucket, model, folder=folder)
        for name in ("model-00002-of-00003.safetensors", *gone):
            bucket.emulator.delete(bucket.name, folder + name)
    with pytest.raises(FileNotFoundError, match="00002-of-00003"):
        load_tensors(bucket.url("a"))
    with pytest.raises(FileNotFoundError, match="only 2 of 3 shards"):
        load_tensors(bucket.url("b"))


def test_a_cached_index_whose_shards_are_gone_is_read_again(bucket, model, assert_same):
    options = {"storage_options": {"stat_cache_max_age": 600}}
    old = put_shards(bucket, model, 3)
    open_tensors(bucket.url("m"), **options)
    for shard in set(old.values()):
        bucket.emulator.delete(bucket.name, f"m/{shard}")
    put_shards(bucket, model, 2)
    assert_same(load_tensors(bucket.url("m"), **options), model)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('{"weight_map": {"x": "../secret.safetensors"}}', "not in the folder"),
        ('{"weight_map": {"x": "/etc/secret.safetensors"}}', "not in the folder"),
        ('{"weight_map": {"x": 1}}', "not in the folder"),
        ('{"weight_map": {"y": "a.safetensors"}}', "'y' is not in shard 'a.safetensors'"),
        ('{"architectures": []}', "no weight_map"),
        ("[]", "not a JSON object"),
        ('{"weight_map": ', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=range(8),
)
def test_a_bad_index_is_refused(bucket, index, message):
    bucket.safetensors("m/a.safetensors", {"x": torch.ones(1)})
    bucket.put(f"m/{INDEX}", index.encode())
    with pytest.raises(ValueError, match=f"{INDEX}: .*{message}"):
        load_tensors(bucket.url("m"))


@pytest.mark.parametrize("other", ["adapter.safetensors", "draft-00002-of-00003.safetensors"])
def test_another_file_does_not_stand_in_for_a_missing_shard(bucket, model, other):
    put_shards(bucket, model)
    for name in ("model-00002-of-00003.safetensors", INDEX):
        bucket.emulator.delete(bucket.name, f"m/{name}")
    bucket.safetensors(f"m/{other}", {"other": torch.ones(1)})
    with pytest.raises(FileNotFoundError, match=r"only [12] of 3 shards"):
        load_tensors(bucket.url("m"))


def test_a_folder_loads_where_absent_names_are_forbidden(bucket, model, assert_same):
    """GCS answers 403, not 404, to a caller who may read objects but not list them."""
    put_shards(bucket, model)
    for name in ("m", "m/model.safetensors", "secret"):
        bucket.emulator.inject("*", "return-403", name=name, forever=True)
    assert_same(load_tensors(bucket.url("m")), model)
    with pytest.raises(PermissionError, match="secret"):
        load_tensors(bucket.url("secret"))


def test_opening_many_arrays_leaves_the_programs_warning_filters_alone(tmp_path):
    for number in range(64):
        np.save(tmp_path / f"{number}.npy", np.ones(1, [(f"f{n}", "u1") for n in range(200)]))
    before, interval = list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        assert len(open_tensors(tmp_path)) == 64
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == before


def test_a_pickled_checkpoint_keeps_its_version(bucket, model):
    url = bucket.safetensors("m.safetensors", model)
    checkpoint = open_tensors(iter([url]), storage_options={"stat_cache_max_age": 0})
    whole, one = pickle.dumps(checkpoint), pickle.dumps(checkpoint["positions"])
    assert torch.equal(pickle.loads(whole)["scale"][...], model["scale"])
    assert torch.equal(pickle.loads(one)[5:], model["positions"][5:])
    bucket.safetensors("m.safetensors", model)
    with pytest.raises(ObjectChangedError, match=r"m\.safetensors"):
        pickle.loads(whole)
