"""Train the dilated denoiser, and write it out with a photograph that it has never seen."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import skimage.data
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn
from torch.nn import functional

DILATIONS = (1, 2, 3, 4, 3, 2, 1)
SIGMA = 25 / 255

# Each ships inside scikit-image's wheel and is CC0 or public domain. The number is its share of
# the patches: most go to everyday scenes in colour, and few to smooth or black pictures.
PHOTOGRAPHS = {
    "astronaut": 8,
    "coffee": 8,
    "rocket": 3,
    "hubble_deep_field": 1,
    "retina": 1,
    "camera": 3,
    "brick": 1,
    "grass": 1,
    "gravel": 1,
}
HELD_OUT = "chelsea"

Pixels = NDArray[np.uint8]


class Denoiser(nn.Module):
    """Predicts the noise in an RGB picture with values in 0..1, and subtracts it."""

    def __init__(self, channels: int = 48) -> None:
        super().__init__()
        widths = [3, *[channels] * (len(DILATIONS) - 1), 3]
        layers: list[nn.Module] = []
        for inputs, outputs, rate in zip(widths[:-1], widths[1:], DILATIONS, strict=True):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=rate, dilation=rate), nn.ReLU()]
        self.noise = nn.Sequential(*layers[:-1])
        # Inner layers start near the identity, which lets a short run do without batch norm.
        with torch.no_grad():
            for conv in self.noise[2:-1:2]:
                conv.weight.mul_(0.5)
                conv.weight[:, :, 1, 1] += torch.eye(channels)
                conv.bias.zero_()

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        clean = image - self.noise(image)
        # Clipping during training would cut off the gradient of every pixel that overshoots.
        return clean if self.training else clean.clamp(0, 1)


def load_scales(name: str) -> list[torch.Tensor]:
    """A photograph at several sizes, each as [3, height, width] in 0..1."""
    picture = Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
    sizes = [(int(picture.width * s), int(picture.height * s)) for s in (1, 0.8, 0.6, 0.45)]
    return [to_tensor(np.array(picture.resize(size, Image.Resampling.BICUBIC))) for size in sizes]


def to_tensor(pixels: Pixels) -> torch.Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255


def random_patch(picture: torch.Tensor, size: int, rng: np.random.Generator) -> torch.Tensor:
    """A crop, turned, mirrored and tinted, because so few photographs cover so few colours."""
    top, left = (rng.integers(extent - size + 1) for extent in picture.shape[1:])
    patch = picture[:, top : top + size, left : left + size].rot90(int(rng.integers(4)), (1, 2))
    if rng.random() < 0.5:
        patch = patch.flip(2)
    gain = torch.tensor(rng.uniform(0.7, 1.1, (3, 1, 1)), dtype=torch.float32)
    return (patch[rng.permutation(3).tolist()] * gain + rng.uniform(-0.05, 0.15)).clamp(0, 1)


def batches(count: int, size: int, seed: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Endless pairs of `count` noisy patches and their originals."""
    rng = np.random.default_rng(seed)
    pool = [scale for name, share in PHOTOGRAPHS.items() for scale in load_scales(name) * share]
    while True:
        picks = rng.integers(len(pool), size=count)
        clean = torch.stack([random_patch(pool[pick], size, rng) for pick in picks])
        noise = torch.from_numpy(rng.standard_normal(tuple(clean.shape), dtype=np.float32))
        # Clipped, as the noise in any picture file is.
        yield (clean + SIGMA * noise).clamp(0, 1), clean


def train(model: nn.Module, steps: int, *, seed: int = 0, bfloat16: bool = False) -> list[float]:
    """Train `model` in place, and return the mean squared error of each step."""
    model.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=1.5e-3, total_steps=steps, pct_start=0.05, cycle_momentum=False
    )
    losses: list[float] = []
    for step, (noisy, clean) in zip(range(1, steps + 1), batches(8, 48, seed), strict=False):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            restored = model(noisy.contiguous(memory_format=torch.channels_last))
        loss = functional.mse_loss(restored, clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 500 == 0:
            print(f"step {step} of {steps}: {decibels(np.mean(losses[-500:])):.2f} dB", flush=True)
    return losses


def decibels(mean_squared_error: float | np.floating) -> float:
    """The PSNR of values in 0..1."""
    return float(-10 * np.log10(mean_squared_error))


def export(model: nn.Module, path: Path) -> None:
    """Write one ONNX file that takes any batch and picture size."""
    program = torch.onnx.export(
        model.to(memory_format=torch.contiguous_format).eval(),
        (torch.zeros(2, 3, 40, 56),),
        input_names=["image"],
        output_names=["clean"],
        dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
        verbose=False,
    )
    proto = program.model_proto
    graph = proto.graph
    # The exporter records stack traces, which hold the paths of the machine that ran it.
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    onnx.helper.set_model_props(proto, {"fewmul.output": "picture"})
    onnx.checker.check_model(proto, full_check=True)
    onnx.save(proto, path)


def write_pictures(folder: Path, seed: int) -> None:
    original = getattr(skimage.data, HELD_OUT)()
    noisy = original / 255 + np.random.default_rng(seed).normal(0, SIGMA, original.shape)
    Image.fromarray(original).save(folder / "original.png", optimize=True)
    Image.fromarray(to_pixels(noisy)).save(folder / "noisy.png", optimize=True)


def to_pixels(values: NDArray[np.floating]) -> Pixels:
    return np.asarray(np.rint(values.clip(0, 1) * 255), dtype=np.uint8)


def measure(folder: Path) -> tuple[float, float]:
    """The PSNR before and after denoising, from the files as written and with 8-bit output."""
    original, noisy = (np.array(Image.open(folder / f"{n}.png")) for n in ("original", "noisy"))
    session = onnxruntime.InferenceSession(folder / "denoiser.onnx")
    (clean,) = session.run(None, {"image": to_tensor(noisy)[None].numpy()})
    restored = to_pixels(clean[0].transpose(1, 2, 0))
    before, after = (decibels(np.mean((p / 255 - original / 255) ** 2)) for p in (noisy, restored))
    return before, after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("target/denoise"))
    parser.add_argument("--steps", type=int, default=16000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bfloat16", action="store_true", help="faster on CPUs that have it")
    parser.add_argument("--fewmul", action="store_true", help="train with fewmul's convolutions")
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    model = Denoiser()
    if args.fewmul:
        import fewmul.torch

        fewmul.torch.convert(model)
    start = time.perf_counter()
    train(model, args.steps, seed=args.seed, bfloat16=args.bfloat16)
    print(f"trained in {time.perf_counter() - start:.0f} s")
    export(model, args.folder / "denoiser.onnx")
    write_pictures(args.folder, args.seed)
    before, after = measure(args.folder)
    print(f"{HELD_OUT}: {before:.2f} dB noisy, {after:.2f} dB denoised")


if __name__ == "__main__":
    main()
