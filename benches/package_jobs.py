"""What each published package is asked to do. Run as a program, it does one job on one engine.

A job loads its package and model, and returns a function that does the work and gives arrays.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data

Work = Callable[[], list[Any]]

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = [
    "A convolution slides a small filter over a picture.",
    "Fewer multiplications make it faster, and the answers stay the same.",
    "Is that so?",
]

# No package may report on its use, or fetch or install anything.
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
}


def magika(_: Path) -> Work:
    import magika

    identifier, files = magika.Magika(), [Path(own.__file__ or "") for own in (os, statistics, np)]

    def work() -> list[Any]:
        results = identifier.identify_paths(files)
        return [[str(own.output.label) for own in results], [own.score for own in results]]

    return work


def rapidocr(_: Path) -> Work:
    import rapidocr

    reader, page = rapidocr.RapidOCR(), skimage.data.page()

    def work() -> list[Any]:
        result = reader(page)
        return [result.txts, result.boxes, result.scores]

    return work


def rembg(folder: Path) -> Work:
    os.environ["U2NET_HOME"] = str(folder)
    import rembg

    session = rembg.new_session("u2net_custom", model_path=str(folder / "matting.onnx"))
    return lambda: [rembg.remove(skimage.data.chelsea(), session=session, only_mask=True)]


def insightface(folder: Path) -> Work:
    import insightface

    model = insightface.model_zoo.get_model(str(folder / "faces.onnx"))
    model.prepare(ctx_id=-1)
    return lambda: [model.get_feat(skimage.data.astronaut()[30:200, 140:310])]


def ultralytics(folder: Path) -> Work:
    os.environ["YOLO_CONFIG_DIR"] = str(folder)
    import ultralytics

    detector = ultralytics.YOLO(folder / "yolo11n.onnx", task="detect")
    settings = {"conf": 1e-6, "max_det": 10, "verbose": False}
    return lambda: [detector(skimage.data.astronaut(), **settings)[0].boxes.data.numpy()]


def silero_vad(_: Path) -> Work:
    import silero_vad
    import torch

    model, seconds = silero_vad.load_silero_vad(onnx=True), torch.arange(48000) / 16000
    # A vowel that comes and goes.
    harmonics = sum(
        torch.sin(seconds * 900 * n + torch.sin(seconds * 30) * n) / n for n in range(1, 12)
    )
    sound = 0.2 * harmonics * torch.sin(seconds * 5).clamp(min=0)
    return lambda: [model.audio_forward(sound[None], 16000).numpy()]


def piper_tts(folder: Path) -> Work:
    import piper

    voice = piper.PiperVoice.load(folder / "voice" / VOICE)
    plain = piper.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda: [own.audio_float_array for own in voice.synthesize(" ".join(SENTENCES), plain)]


def fastembed(folder: Path) -> Work:
    import fastembed
    from fastembed.common.model_description import ModelSource, PoolingType

    fastembed.TextEmbedding.add_custom_model(
        "local", PoolingType.MEAN, True, ModelSource(hf="local"), 384
    )
    model = fastembed.TextEmbedding(
        "local", str(folder), specific_model_path=str(folder / "encoder")
    )
    return lambda: list(model.embed(SENTENCES))


def optimum(folder: Path) -> Work:
    import transformers
    from optimum.onnxruntime import ORTModelForFeatureExtraction

    path = folder / "encoder"
    tokens = transformers.AutoTokenizer.from_pretrained(path)(
        SENTENCES, padding=True, return_tensors="pt"
    )
    models = [
        ORTModelForFeatureExtraction.from_pretrained(
            path, subfolder="onnx", file_name="model.onnx", use_io_binding=binds
        )
        for binds in (False, True)
    ]
    return lambda: [model(**tokens).last_hidden_state.numpy() for model in models]


JOBS = {
    own.__name__: own
    for own in (
        magika,
        rapidocr,
        rembg,
        insightface,
        ultralytics,
        silero_vad,
        piper_tts,
        fastembed,
        optimum,
    )
}


def main(name: str, engine: str, folder: str, result: str) -> None:
    os.environ.update(QUIET)
    if engine == "fewmul":
        import fewmul

        fewmul.install_as_onnxruntime()
    work = JOBS[name](Path(folder))
    outputs, seconds = work(), []
    for _ in range(9):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    used = sys.modules["onnxruntime"].InferenceSession.__module__.partition(".")[0]
    if used != engine:
        sys.exit(f"{name} has run on {used}, not on {engine}")
    np.savez(result, statistics.median(seconds), *outputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
