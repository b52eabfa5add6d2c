"""Exports torchvision's networks with PyTorch's default exporter: python -m models.vision FOLDER

The weights are seeded. Batch norms get the statistics of the input, or a deep network would give nearly zeros.
"""

import sys
from pathlib import Path

NETWORKS = ("resnet18", "mobilenet_v3_small", "convnext_tiny", "swin_t")


def export(name: str, folder: Path) -> None:
    import torch
    import torchvision

    torch.manual_seed(0)
    network, images = getattr(torchvision.models, name)(), torch.randn(4, 3, 224, 224)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    with torch.no_grad():
        network(images)
    torch.onnx.export(network.eval(), (images[:1],), folder / f"{name}.onnx", input_names=["x"], verbose=False)


if __name__ == "__main__":
    for chosen in sys.argv[2:] or NETWORKS:
        export(chosen, Path(sys.argv[1]))
