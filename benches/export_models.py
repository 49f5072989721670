"""Exports seeded models that hold more than layers, as NAME.onnx with inputs in NAME.npz."""

import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from cases import Array, cropped_photograph, photographs
from networks import calibrate, initialise
from torch import Tensor, nn
from torch.nn import functional


class Composed(nn.Module):
    """Calls `function` on the input and the layers."""

    def __init__(self, function: Callable[..., Any], *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Any:
        return self.function(x, *self.layers)


def noise(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def lively(model: nn.Module) -> nn.Module:
    """Gives a network weights and statistics with which its output depends on its input."""
    initialise(model)
    calibrate(model, photographs(0, 4, 224, 224))
    return model.eval()


def save(path: Path, model: nn.Module, x: Any, opset: int | None = None) -> None:
    """A given opset selects PyTorch's newer exporter. A list holds a detector's one picture."""
    is_listed = isinstance(x, list)
    argument = [torch.from_numpy(x[0])] if is_listed else torch.from_numpy(x)
    with torch.no_grad():
        keywords = {
            "dynamo": opset is not None,
            "opset_version": opset or 17,
            "external_data": False,
        }
        torch.onnx.export(
            model.eval(), (argument,), path, input_names=["x"], verbose=False, **keywords
        )
    np.savez(path.with_suffix(".npz"), x=x[0] if is_listed else x)


def deformable(path: Path) -> None:
    layers = nn.Conv2d(16, 18, 3, padding=1), torchvision.ops.DeformConv2d(16, 16, 3, padding=1)
    save(
        path,
        Composed(lambda x, offsets, conv: conv(x, offsets(x)), *layers),
        noise(1, 16, 32, 32),
        19,
    )


def fourier_unit(path: Path) -> None:
    def forward(x: Tensor, conv: nn.Module) -> Tensor:
        spectrum = torch.fft.rfft2(x)
        parts = conv(torch.cat([spectrum.real, spectrum.imag], 1)).chunk(2, 1)
        return torch.fft.irfft2(torch.complex(*parts), s=x.shape[2:])

    save(path, Composed(forward, nn.Conv2d(6, 6, 1)), photographs(0, 1, 64, 64), 20)


def mask_rcnn(path: Path) -> None:
    limits = {"box_score_thresh": 0.0, "box_detections_per_img": 10, "rpn_post_nms_top_n_test": 100}
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, min_size=320, max_size=320, **limits
    )
    lively(model.backbone)
    # PyTorch's own weights make scores and masks so steep that ONNX Runtime differs from itself.
    heads = model.roi_heads
    for layer in heads.box_predictor.cls_score, heads.mask_predictor.mask_fcn_logits:
        nn.init.normal_(layer.weight, std=0.005)
    save(path, model, [photographs(2, 1, 320, 320)[0]])


def optimised_resnet(path: Path) -> None:
    import onnxruntime

    save(path, lively(torchvision.models.resnet18()), photographs(0, 1, 224, 224))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(path.read_bytes(), options)


def packed_lstm(path: Path) -> None:
    def forward(x: Tensor, conv: nn.Module, lstm: nn.Module) -> Tensor:
        steps, lengths = conv(x).relu().transpose(1, 2), (x[:, 0] != 0).sum(1)
        packed = nn.utils.rnn.pack_padded_sequence(steps, lengths, batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(lstm(packed)[0], batch_first=True)[0]

    lstm = nn.LSTM(256, 256, bidirectional=True, batch_first=True)
    save(path, Composed(forward, nn.Conv1d(80, 256, 5, padding=2), lstm), noise(1, 80, 200))


def sam_encoder(path: Path) -> None:
    import transformers

    sizes = {"hidden_size": 192, "num_hidden_layers": 2, "num_attention_heads": 3, "mlp_dim": 768}
    config = transformers.SamVisionConfig(
        image_size=512, global_attn_indexes=[1], initializer_range=0.02, **sizes
    )
    encoder = Composed(lambda x, own: own(x).last_hidden_state, transformers.SamVisionModel(config))
    save(path, encoder, photographs(0, 1, 512, 512))


def label_map(path: Path) -> None:
    network = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    model = Composed(lambda x, own: own(x)["out"].argmax(1), lively(network))
    save(path, model, photographs(0, 1, 512, 512))


def spectrogram(path: Path) -> None:
    window = torch.hann_window(400)

    def forward(x: Tensor, conv: nn.Module) -> Tensor:
        return conv(torch.stft(x, 400, 160, window=window, return_complex=False).pow(2).sum(-1))

    save(path, Composed(forward, nn.Conv1d(201, 64, 3)), noise(1, 16000))


def raw_pixels(path: Path) -> None:
    def forward(x: Tensor, network: nn.Module) -> Any:
        planes = x[..., [2, 1, 0]].permute(0, 3, 1, 2).float() / 255
        return (
            network(functional.interpolate(planes, (224, 224), mode="bilinear")).softmax(1).topk(5)
        )

    pixels = np.array(cropped_photograph("chelsea", 720, 1280))[None]
    save(path, Composed(forward, lively(torchvision.models.mobilenet_v3_small())), pixels)


def attention(path: Path) -> None:
    import timm

    save(path, timm.create_model("vit_tiny_patch16_224", depth=2), photographs(0, 1, 224, 224), 23)


def noisy_decoder(path: Path) -> None:
    def forward(x: Tensor, encoder: nn.Module, decoder: nn.Module) -> Tensor:
        mean, log_deviation = encoder(x).chunk(2, 1)
        return decoder(mean + torch.randn_like(mean) * log_deviation.exp() * 0.667).tanh()

    layers = nn.Conv1d(80, 384, 1), nn.ConvTranspose1d(192, 1, 16, 8, 4)
    save(path, Composed(forward, *layers), noise(1, 80, 100))


def warp(path: Path) -> None:
    def forward(x: Tensor, flow: nn.Module) -> Tensor:
        grid = functional.interpolate(flow(x), scale_factor=2, mode="bilinear").permute(0, 2, 3, 1)
        return functional.grid_sample(x, grid, padding_mode="border", align_corners=True)

    convs = [nn.Conv2d(inputs, 32, 3, stride, 1) for inputs, stride in ((3, 2), (32, 2), (32, 1))]
    layers = [layer for conv in convs for layer in (conv, nn.PReLU(32))]
    flow = nn.Sequential(*layers, nn.ConvTranspose2d(32, 2, 4, 2, 1))
    save(path, Composed(forward, flow), photographs(0, 1, 512, 896))


def yolo11n(path: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=folder)
        import ultralytics

        detector = ultralytics.YOLO("yolo11n.yaml")
        # The last layer turns distributions into distances, and is not learnt.
        steps = detector.model.model[-1].dfl.conv.weight
        fixed = steps.clone()
        lively(detector.model)
        steps.copy_(fixed)
        shutil.move(detector.export(format="onnx", simplify=False), path)
    np.savez(path.with_suffix(".npz"), images=photographs(0, 1, 640, 640))


MODELS = {
    own.__name__: own
    for own in (
        attention,
        deformable,
        fourier_unit,
        label_map,
        mask_rcnn,
        noisy_decoder,
        optimised_resnet,
        packed_lstm,
        raw_pixels,
        sam_encoder,
        spectrogram,
        warp,
        yolo11n,
    )
}


def exported(name: str, folder: Path) -> Path:
    """The model's path. Its inputs are written last, so they mark a finished export."""
    path = folder / f"{name}.onnx"
    if not path.with_suffix(".npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        MODELS[name](path)
    return path
