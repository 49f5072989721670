"""What a run was asked for, and what it runs on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

BUNDLE = Path(__file__).resolve().parents[2]
COMMAND = BUNDLE / "bin" / "fewmul"
KERNEL_TESTS = BUNDLE / "bin" / "kernel-tests"
EMULATOR = "gpu-emulator"
ALGORITHMS = (
    "auto",
    "direct",
    *(f"winograd-f{tile}-{form}" for form in ("unfused", "fused") for tile in (2, 4)),
    *(f"winograd-f2-{exchange}" for exchange in ("lanes", "shared", "private")),
)
FAMILIES = ("winograd", "winograd-f2", "winograd-f4", "winograd-fused", "winograd-unfused")


@dataclass(frozen=True)
class Gpu:
    device: str
    """`cuda:N`, `rocm:N` or the emulator."""
    description: str
    target: str
    precisions: Sequence[str]

    @property
    def is_emulated(self) -> bool:
        return self.device == EMULATOR

    @property
    def place(self) -> tuple[str, int]:
        """Its type and number, as `OrtValue` and `IOBinding` take them."""
        kind, _, number = self.device.partition(":")
        return kind, int(number or 0)

    @property
    def is_nvidia(self) -> bool:
        return self.device.startswith("cuda")


@dataclass(frozen=True)
class Settings:
    gpu: Gpu
    scratch: Path
    """For models and the like, which are no part of the results."""
    patterns: Sequence[str]
    """Of the cases' names. With none, every case runs."""
    batches: Sequence[int]
    algorithm: str | None
    tune: bool
    largest_batch: int
    rounds: int
    jobs: int
    patience: float
    """The seconds after which a process counts as hung."""

    @property
    def short_patience(self) -> float:
        """For a process that times nothing. Such a one is the first to meet a kernel that hangs."""
        return self.patience / 3

    def batches_or(self, *usual: int) -> Sequence[int]:
        return self.batches or ([1] if self.gpu.is_emulated else usual)
