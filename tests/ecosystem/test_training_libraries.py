"""Libraries for checkpoints, logs and shards, used as they would be with gcsfs."""

import csv
import inspect

import fsspec
import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
import webdataset
from lightning.fabric.utilities import cloud_io
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.saving import load_hparams_from_yaml, save_hparams_to_yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

import cisternfs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def state(seed):
    generator = torch.Generator().manual_seed(seed)
    return {"w": torch.rand(700, 1000, generator=generator), "b": torch.full((3,), seed)}


def test_torch_save_and_load(root, reading, writing):
    with writing(), fsspec.open(f"{root}/m.pt", "wb") as file:
        torch.save(state(1), file)
    with reading(), fsspec.open(f"{root}/m.pt") as file:
        torch.testing.assert_close(torch.load(file), state(1), rtol=0, atol=0)


def test_a_failed_torch_save_keeps_the_last_checkpoint(root):
    fs = fsspec.filesystem("gs")
    fs.pipe(f"{root}/m.pt", b"good")
    with pytest.raises(TypeError, match="pickle"), fs.open(f"{root}/m.pt", "wb") as file:
        torch.save({**state(1), "bad": (each for each in "abc")}, file)
    assert fs.cat(f"{root}/*") == {root.removeprefix("gs://") + "/m.pt": b"good"}


@pytest.mark.parametrize("in_background", [False, True])
def test_distributed_checkpoint(root, reading, writing, in_background):
    with writing():
        dcp.save(state(1), checkpoint_id=f"{root}/step")
        if in_background:
            dcp.async_save(state(2), checkpoint_id=f"{root}/step").result()
        else:
            dcp.save(state(2), checkpoint_id=f"{root}/step")
    loaded = state(0)
    with reading():
        dcp.load(loaded, checkpoint_id=f"{root}/step")
    torch.testing.assert_close(loaded, state(2), rtol=0, atol=0)


class Model(lightning.LightningModule):
    def __init__(self, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)


def fit(root, epochs, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        default_root_dir=root,
        logger=CSVLogger(root, "logs", flush_logs_every_n_steps=1),
        callbacks=ModelCheckpoint(f"{root}/checkpoints", save_last=True),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model := Model(0.25), torch.utils.data.DataLoader(torch.ones(2, 4)), **options)
    return model


@pytest.mark.parametrize("registered", [True, False])
def test_lightning_saves_logs_and_resumes(
    request, monkeypatch, gcs_emulator, gcs_bucket, counted, registered
):
    # An earlier test's `register` has changed it for good.
    monkeypatch.setattr(cloud_io, "_is_object_storage", inspect.unwrap(cloud_io._is_object_storage))
    root = request.getfixturevalue("root") if registered else f"cistern://{gcs_bucket}"
    with counted("bytes_sent", "read_bytes"):
        fit(root, 2)
        model = fit(root, 3, ckpt_path=f"{root}/checkpoints/last.ckpt")
        loaded = Model.load_from_checkpoint(f"{root}/checkpoints/last.ckpt")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert gcs_emulator.names(gcs_bucket) == [
        "checkpoints/epoch=2-step=6.ckpt",
        "checkpoints/last.ckpt",
        *(f"logs/version_{n}/{name}" for n in (0, 1) for name in ("hparams.yaml", "metrics.csv")),
    ]
    logs = [gcs_emulator.get(gcs_bucket, f"logs/version_{n}/metrics.csv").decode() for n in (0, 1)]
    steps = [[row["step"] for row in csv.DictReader(log.splitlines())] for log in logs]
    assert steps == [["0", "1", "2", "3"], ["4", "5"]]


def test_lightning_writes_into_a_folder_that_nobody_made(root, writing):
    """As with gcsfs. It is what `TensorBoardLogger` does, whose event files bypass fsspec."""
    path = f"{TensorBoardLogger(root).log_dir}/hparams.yaml"
    with writing():
        save_hparams_to_yaml(path, {"rate": 0.5})
    assert load_hparams_from_yaml(path) == {"rate": 0.5}
    assert TensorBoardLogger(root).version == 1


@pytest.mark.parametrize("cached", [False, True])
def test_webdataset_goes_through_our_handler(root, reading, writing, tmp_path, cached):
    assert webdataset.gopen_schemes["gs"] is cisternfs.gopen
    with writing(), webdataset.ShardWriter(f"{root}/s-%d.tar", maxcount=4, verbose=0) as sink:
        for number in range(10):
            sink.write({"__key__": f"k{number}", "cls": number})
    options = {"cache_dir": str(tmp_path)} if cached else {}
    with reading():
        samples = webdataset.WebDataset(root + "/s-{0..2}.tar", shardshuffle=False, **options)
        assert [sample["cls"] for sample in samples.decode()] == list(range(10))
