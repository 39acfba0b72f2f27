"""Published models, which are downloaded from Hugging Face once and then cached."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download

from cisternfs.tensors import load_into, load_tensors, save_tensors

pytestmark = pytest.mark.timeout(600)


def test_gpt2_loads_bit_identical_to_the_safetensors_library(bucket, assert_same):
    path = hf_hub_download("openai-community/gpt2", "model.safetensors")
    bucket.emulator.configure(md5=False)
    url = bucket.put("gpt2/model.safetensors", Path(path).read_bytes())
    assert_same(load_tensors(url), safetensors.torch.load_file(path))


def test_smollm2_gives_the_logits_of_transformers_loaded_and_saved(bucket, tmp_path):
    from transformers import AutoModelForCausalLM

    def logits(model):
        with torch.no_grad():
            return model.eval()(torch.tensor([[1, 4093, 198, 19556, 28]])).logits

    for name in ("config.json", "model.safetensors"):
        folder = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).parent
    reference = AutoModelForCausalLM.from_pretrained(folder)
    expected = logits(reference)
    reference.save_pretrained(tmp_path / "sharded", max_shard_size="60MB")
    bucket.emulator.configure(md5=False)
    for path in (tmp_path / "sharded").iterdir():
        bucket.put(f"smol/{path.name}", path.read_bytes())
        path.unlink()
    assert sum(name.endswith(".safetensors") for name in bucket.names()) > 3

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(reference.config)
    model.model.rotary_emb = type(model.model.rotary_emb)(reference.config)
    assert load_into(model, bucket.url("smol")) == ([], [])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(logits(model), expected)

    save_tensors(model.state_dict(), tmp_path / "saved", max_shard_bytes=100_000_000)
    reference.config.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), expected)
