"""Exports many architectures, and compares each one's outputs and gradients with PyTorch's.

Weights are random, with running statistics measured on stand-in images, so nothing is downloaded. Gradients are those
of every norm layer's affine values, with batch statistics, against float64 autograd.

    python -m benchmarks.models.architectures [NAME ...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
import transformers

import edge_tta
from edge_tta.models.inputs import examples, normalised
from edge_tta_runtime.bundle import Bundle
from edge_tta_runtime.engine import Plan
from edge_tta_runtime.info import Input
from edge_tta_runtime.pytorch.network import named_outputs

SMALL, FULL, WIDE = (96, 96), (224, 224), (64, 96)
TIMM = {
    SMALL: """resnet18 resnet50 resnet26d resnext26ts seresnet18 mobilenetv2_100 mobilenetv3_large_100
        mobilenetv4_conv_small efficientnet_b0 tf_efficientnet_lite0 regnety_004 ghostnet_100 repvgg_a0 resnet50_gn
        convnext_atto convnextv2_atto poolformer_s12 efficientvit_b0 edgenext_xx_small""",
    (128, 128): "mobilevit_xxs",
    FULL: """vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 vit_tiny_r_s16_p8_224 swin_tiny_patch4_window7_224
        levit_128s tiny_vit_5m_224""",
}
TORCHVISION = {
    SMALL: """resnext50_32x4d densenet121 shufflenet_v2_x1_0 mobilenet_v3_small regnet_x_400mf efficientnet_b0
        mnasnet0_5 convnext_tiny""",
    FULL: "vit_b_32 swin_t",
    WIDE: "deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large fcn_resnet50",
}
HUGGING_FACE = {
    SMALL: "ResNetForImageClassification MobileNetV2ForImageClassification",
    FULL: """ViTForImageClassification DeiTForImageClassification SwinForImageClassification
        ConvNextForImageClassification""",
    WIDE: "SegformerForSemanticSegmentation",
}
SIZES = {
    f"{library}:{name}": size
    for library, table in {"timm": TIMM, "torchvision": TORCHVISION, "hf": HUGGING_FACE}.items()
    for size, names in table.items()
    for name in names.split()
}
NORMALISATION = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}


def build(name):
    library, model = name.split(":")
    if library == "timm":
        return timm.create_model(model, num_classes=10)
    if library == "torchvision":
        return torchvision.models.get_model(
            model, num_classes=10, **({"weights_backbone": None} if SIZES[name] == WIDE else {})
        )
    kind = getattr(transformers, model)
    shallow = {"num_hidden_layers": 3} if model.startswith(("ViT", "DeiT")) else {}
    return kind(kind.config_class(num_labels=10, **shallow))


def with_batch_statistics(module, on):
    for layer in module.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.training, layer.momentum = on, 1.0
    return module


def compare(name, path):
    torch.manual_seed(0)
    module, size = build(name).eval(), SIZES.get(name, FULL)
    for tensor in module.parameters():  # many models start with zeros that would hide whole branches
        if tensor.abs().max() < 1e-3:
            tensor.data.normal_(0, 0.05 if tensor.ndim > 1 else 0.2)
    inputs = [Input("image", (*size, 3), **NORMALISATION)]
    batch = examples(inputs, 4)
    images = torch.from_numpy(normalised(inputs, batch)[0])
    with torch.no_grad():
        with_batch_statistics(module, True)(images)
        frozen = named_outputs(with_batch_statistics(module, False)(images))["logits"].numpy()
    edge_tta.export(module, path, size=size, **NORMALISATION)

    bundle = Bundle(path)
    engine = bundle.open(Plan("gradients", 4, bundle.info.affine), 2)
    state = batch, engine.source_values, engine.source_statistics
    logits = engine.predict(*state)["logits"]
    upstream = np.random.default_rng(0).standard_normal(logits.shape, np.float32)
    gradient = engine.backward(engine.forward(*state), {"logits": upstream})

    def autograd(dtype):
        output = named_outputs(with_batch_statistics(module.to(dtype), True)(images.to(dtype)))["logits"]
        tensors = [module.get_parameter(each.name) for each in bundle.info.affine]
        return torch.cat([g.ravel() for g in torch.autograd.grad(output, tensors, torch.from_numpy(upstream))]).numpy()

    single, double = autograd(torch.float32), autograd(torch.float64)
    errors = [np.linalg.norm(each - double) / np.linalg.norm(double) for each in (gradient, single)]
    if segments := sorted({op.attrs["type"] for op in bundle.graph.ops if op.kind == "onnx"}):
        raise edge_tta.EdgeTTAError(f"it needs ONNX Runtime for {', '.join(segments)}")
    return np.abs(logits - frozen).max(), *errors


def main():
    print("| model | logit error | gradient error | PyTorch's in float32 |\n|---|---|---|---|")
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or SIZES:
            try:
                logits, gradients, theirs = compare(name, Path(folder) / "model.etta")
                failures += not (logits <= 1e-3 and gradients <= 2e-2)
                print(f"| `{name}` | {logits:.0e} | {gradients:.0e} | {theirs:.0e} |", flush=True)
            except edge_tta.EdgeTTAError as error:
                failures += 1
                print(f"| `{name}` | refused: {error} | | |", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
