"""Data-parallel training from tar shards, which goes on exactly where it was stopped.

    torchrun --nproc-per-node 2 examples/train_ddp.py gs://my-bucket/train gs://my-bucket/run.pt

Each sample has `x.npy`, 8 float32 features, and `cls`, a label from 0 to 9. Kill the job at any
moment and run the same command again. It uses NCCL where there are GPUs, and gloo elsewhere.
"""

import argparse
import io
import os

import numpy as np
import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

import cisternfs
from cisternfs.data import DeviceLoader, ShardDataset


def decode(sample):
    return np.load(io.BytesIO(sample["x.npy"])), int(sample["cls"])


def save(fs, url, model, optimizer, loader, epoch, step):
    """Every rank's position goes into one object, which appears whole or not at all."""
    positions = [None] * dist.get_world_size()
    dist.all_gather_object(positions, loader.state_dict())
    if dist.get_rank() == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        with fs.open(url, "wb") as file:
            torch.save(state | {"positions": positions, "epoch": epoch, "step": step}, file)
        print(f"saved step {step}", flush=True)


def restore(fs, url, model, optimizer, loader):
    """Return the epoch and step to go on from."""
    if not fs.exists(url):
        return 0, 0
    with fs.open(url) as file:
        state = torch.load(file, map_location="cpu")
    if len(state["positions"]) != dist.get_world_size():
        raise SystemExit(f"{url} was saved by {len(state['positions'])} ranks: use as many")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    loader.load_state_dict(state["positions"][dist.get_rank()])
    if dist.get_rank() == 0:
        print(f"resumed after step {state['step']}", flush=True)
    return state["epoch"], state["step"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shards", help="a folder, glob or brace range")
    parser.add_argument("checkpoint", help="a gs:// URL")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=5, metavar="STEPS")
    args = parser.parse_args()

    device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 10).to(device)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    dataset = ShardDataset(args.shards, shuffle=True, transform=decode)
    loader = DeviceLoader(StatefulDataLoader(dataset, batch_size=8, num_workers=2), device)
    fs = cisternfs.CisternFileSystem()
    first_epoch, step = restore(fs, args.checkpoint, model, optimizer, loader)
    for epoch in range(first_epoch, args.epochs):
        dataset.set_epoch(epoch)
        for features, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(parallel(features), labels).backward()
            optimizer.step()
            step += 1
            if step % args.save_every == 0:
                save(fs, args.checkpoint, model, optimizer, loader, epoch, step)
    save(fs, args.checkpoint, model, optimizer, loader, args.epochs, step)
    if dist.get_rank() == 0:
        print(f"waited for data {loader.stats()['wait_fraction']:.1%} of the time")
    dist.barrier()  # gloo can abort a rank that exits straight after a collective on tensors.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
