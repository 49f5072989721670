"""Trains a small denoiser with fewmul's convolutions, on any number of processes.

The processes share each batch, so their number changes the result only by rounding.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch

# This module keeps the default process group for good, as a default argument, if there is one when
# it is first imported. DistributedDataParallel would import it then.
import torch.distributed.nn
from PIL import Image
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import fewmul.torch

PHOTOGRAPH = Path(__file__).resolve().parents[1] / "denoise" / "original.png"
BATCH, PATCH, CHANNELS = 16, 48, 32
SIGMA = 50


def network() -> nn.Module:
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, rate in (3, 1), (CHANNELS, 2), (CHANNELS, 1):
        layers += [nn.Conv2d(inputs, CHANNELS, 3, padding=rate, dilation=rate), nn.SiLU()]
    layers.append(nn.Conv2d(CHANNELS, 3, 3, padding=1))
    for conv in layers[:-1:2]:
        nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(*layers)


def batch(picture: torch.Tensor, step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy patches and their noise, which are the same in every process."""
    rng = np.random.default_rng(step)
    corners = rng.integers(np.array(picture.shape[1:]) - PATCH, size=(BATCH, 2))
    clean = torch.stack([picture[:, y : y + PATCH, x : x + PATCH] for y, x in corners])
    noise = torch.from_numpy(rng.standard_normal(clean.shape, dtype=np.float32))
    return clean + noise, noise


def train(model: nn.Module, steps: int, rank: int, processes: int) -> None:
    shared = DistributedDataParallel(model) if processes > 1 else model
    # In units of the noise, so a loss of 1 is that of leaving the picture as it is.
    picture = (torch.from_numpy(np.array(Image.open(PHOTOGRAPH))).permute(2, 0, 1) - 128.0) / SIGMA
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        noisy, noise = (whole[rank::processes] for whole in batch(picture, step))
        guess = shared(noisy.contiguous(memory_format=torch.channels_last))
        loss = nn.functional.mse_loss(guess, noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if processes > 1:
            distributed.all_reduce(loss.detach())
        if rank == 0:
            print(f"step {step}: loss {loss.item() / processes:.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the weights here")
    args = parser.parse_args()

    model = fewmul.torch.convert(network()).to(memory_format=torch.channels_last)
    rank, processes = 0, int(os.environ.get("WORLD_SIZE", 1))
    if BATCH % processes:
        parser.error(f"{processes} processes cannot share a batch of {BATCH} evenly")
    if processes > 1:
        distributed.init_process_group("gloo")
        rank = distributed.get_rank()

    train(model, args.steps, rank, processes)
    if rank == 0:
        print("engines:", *(layer.engine for layer in fewmul.torch.report(model)))
        if args.save:
            torch.save(model.state_dict(), args.save)
    if processes > 1:
        # This joins Gloo's threads only if nothing else holds the group, so the wrapper has to be
        # gone. A thread that is left may free its last tensor while Python exits, which aborts.
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
