import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from cisternfs._staging import Device
from cisternfs.tensors import load_into
from filesystem_api import DataLossError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(500, 128)
        self.norm = nn.BatchNorm1d(128)
        self.conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        self.head = nn.Linear(128, 500, bias=False)
        self.head.weight = self.embed.weight


@pytest.fixture
def state():
    return {
        name: t.clone().contiguous().random_(0, 100) for name, t in Net().state_dict().items()
    } | {
        name: torch.arange(500 * 128.0).reshape(500, 128)
        for name in ("embed.weight", "head.weight")
    }


def without(state, *names):
    return {name: tensor for name, tensor in state.items() if name not in names}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_are_filled_in_place_in_their_own_dtype(bucket, state, assert_same, dtype):
    module = Net().to(dtype)
    before = {n: (t, t.data_ptr()) for n, t in module.state_dict(keep_vars=True).items()}
    assert load_into(module, bucket.safetensors("m.safetensors", state)) == ([], [])
    for name, tensor in module.state_dict(keep_vars=True).items():
        assert tensor is before[name][0] and tensor.data_ptr() == before[name][1]
    expected = {n: t.to(dtype) if t.is_floating_point() else t for n, t in state.items()}
    assert_same(module.state_dict(), expected)
    assert module.embed.weight.untyped_storage().resizable()


@pytest.mark.parametrize("absent", [(), ("head.weight",), ("embed.weight",)])
def test_meta_parameters_are_materialised_and_stay_tied(bucket, state, assert_same, absent):
    with torch.device("meta"):
        module = Net()
    module.conv.bias.requires_grad_(False).note = "kept"
    load_into(module, bucket.safetensors("m.safetensors", without(state, *absent)))
    assert_same(module.state_dict(), state)
    assert module.head.weight is module.embed.weight
    assert isinstance(module.embed.weight, nn.Parameter)
    assert (module.conv.bias.requires_grad, module.conv.bias.note) == (False, "kept")
    assert not isinstance(module.norm.running_mean, nn.Parameter)
    module.head(module.embed(torch.tensor([1]))).sum().backward()
    assert module.embed.weight.grad.any()


def test_buffers_that_no_checkpoint_can_fill_are_reported(bucket):
    module = nn.Linear(2, 2, device="meta")
    module.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.warns(RuntimeWarning, match="still on the meta device: 'table'"):
        load_into(module, bucket.safetensors("m.safetensors", nn.Linear(2, 2).state_dict()))


def test_a_torch_file_with_shared_storage_fills_separate_parameters(bucket, assert_same):
    base = torch.randn(300, 300)
    state = {"0.weight": base, "1.weight": base.T, "0.bias": base[7], "1.bias": base[:, 9]}
    module = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))
    load_into(module, bucket.written("m.pt", lambda file: torch.save(state, file)))
    assert_same(module.state_dict(), state)


def test_names_are_changed_by_a_mapping_or_a_function(bucket, state, assert_same):
    stored = {f"module.{name}": tensor for name, tensor in state.items()} | {"step": torch.ones(1)}
    url = bucket.safetensors("m.safetensors", stored)
    mapping = {f"module.{name}": name for name in state} | {"step": None}
    for rename in (mapping, lambda name: name.partition(".")[2] or None):
        module = Net()
        assert load_into(module, url, rename=rename) == ([], [])
        assert_same(module.state_dict(), state)
    with pytest.raises(ValueError, match="the same name 'x'"):
        load_into(Net(), url, rename=lambda name: "x")


def test_keys_that_differ_are_reported_and_strict_changes_nothing(bucket, state, assert_same):
    stored = without(state, "conv.bias") | {"extra": torch.ones(1 << 20)}
    url = bucket.safetensors("m.safetensors", stored)
    module = Net()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with pytest.raises(RuntimeError, match=r"missing keys: 'conv\.bias'; unexpected keys: 'extra'"):
        load_into(module, url)
    assert_same(module.state_dict(), before)
    keys = load_into(module, url, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["conv.bias"], ["extra"])
    assert_same(module.state_dict(), state | {"conv.bias": before["conv.bias"]})
    assert bucket.emulator.counters().bytes_sent < 1 << 20


def test_a_wrong_shape_is_an_error_even_when_not_strict(bucket, state):
    url = bucket.safetensors("m.safetensors", state | {"conv.bias": torch.ones(1)})
    with pytest.raises(RuntimeError, match=r"'conv.bias' is \(1,\) in the file and \(4,\)"):
        load_into(Net(), url, strict=False)


def test_corruption_is_caught_and_leaves_meta_parameters_alone(bucket, state):
    url = bucket.safetensors("m.safetensors", state)
    bucket.emulator.inject("download", "return-corrupted-data", after=1)
    with torch.device("meta"):
        module = Net()
    with pytest.raises(DataLossError):
        load_into(module, url)
    assert all(parameter.is_meta for parameter in module.parameters())


def test_autograd_notices_that_parameters_changed(bucket):
    module = nn.Linear(2, 2)
    loss = (module.weight**2).sum()
    load_into(module, bucket.safetensors("m.safetensors", nn.Linear(2, 2).state_dict()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_copies_made_by_a_state_dict_hook_are_refused_and_views_are_filled(bucket):
    def hooked(change):
        module = torch.nn.Linear(3, 3, bias=False)
        module.register_state_dict_post_hook(
            lambda module, state, *_: state.update(weight=change(state["weight"]))
        )
        return module

    weight = torch.arange(9.0).reshape(3, 3)
    url = bucket.safetensors("m.safetensors", {"weight": weight})
    with pytest.raises(RuntimeError, match="copies of 'weight'"):
        load_into(hooked(torch.clone), url)
    load_into(transposed := hooked(torch.t), url)
    assert torch.equal(transposed.weight.T, weight)


def test_views_made_by_a_hook_are_filled_when_the_module_moves(bucket):
    module = nn.Linear(3, 3, bias=False)
    module.register_state_dict_post_hook(
        lambda module, state, *_: state.update(weight=state["weight"].T)
    )
    weight = torch.arange(9.0).reshape(3, 3)
    elsewhere = Device("cpu:0")  # Treated as a device other than the module's.
    load_into(module, bucket.safetensors("m.safetensors", {"weight": weight}), device=elsewhere)
    assert torch.equal(module.weight.T, weight)


@pytest.mark.parametrize("first", ["embed.weight", "head.weight"])
def test_tied_names_that_disagree_load_as_in_load_state_dict(bucket, state, assert_same, first):
    state = {first: None} | state | {"head.weight": torch.ones(500, 128)}
    module, expected = Net(), Net()
    load_into(module, bucket.written("m.pt", lambda file: torch.save(state, file)))
    expected.load_state_dict(state)
    assert_same(module.state_dict(), expected.state_dict())


def test_a_module_built_in_inference_mode_is_filled_with_casts(bucket, state, assert_same):
    with torch.inference_mode():
        module = nn.Linear(128, 500, bias=False, dtype=torch.float64)
    load_into(module, bucket.safetensors("m.safetensors", {"weight": state["head.weight"]}))
    assert_same(module.state_dict(), {"weight": state["head.weight"].double()})


@pytest.mark.parametrize(
    ("odd", "kind"),
    [(torch.eye(2).to_sparse(), "sparse"), (TwoTensor(torch.eye(2), torch.eye(2)), "TwoTensor")],
)
def test_tensors_that_are_not_dense_are_refused_only_if_stored(bucket, assert_same, odd, kind):
    module, state = nn.Linear(2, 2), nn.Linear(2, 2).state_dict()
    module.register_buffer("odd", odd)
    keys = load_into(module, bucket.safetensors("a.safetensors", state), strict=False)
    assert keys == (["odd"], [])
    assert_same(without(module.state_dict(), "odd"), state)
    with pytest.raises(RuntimeError, match=f"'odd' is a {kind}"):
        load_into(module, bucket.safetensors("b.safetensors", state | {"odd": torch.eye(2)}))


def test_swapped_arguments_are_explained():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not str"):
        load_into("model.safetensors", Net())
