"""A PyTorch ResNet with torchvision's and timm's parameter names, as test oracle and baseline."""

import torch
from torch import nn
from torch.nn import functional

BLOCK_COUNTS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 152: (3, 8, 36, 3)}


def _make_convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        layer_specs = [(inputs, width, 3, stride), (width, width, 3)]
        if bottleneck:
            layer_specs = [(inputs, width, 1), (width, width, 3, stride), (width, self.outputs, 1)]
        self.count = len(layer_specs)
        for number, layer in enumerate(layer_specs, 1):
            self.add_module(f"conv{number}", _make_convolution(*layer))
            self.add_module(f"bn{number}", nn.BatchNorm2d(layer[1]))
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != self.outputs:
            self.downsample.append(_make_convolution(inputs, self.outputs, 1, stride))
            self.downsample.append(nn.BatchNorm2d(self.outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for number in range(1, self.count + 1):
            y = self.get_submodule(f"bn{number}")(self.get_submodule(f"conv{number}")(y))
            if number == self.count:
                y += self.downsample(x)
            y = y.relu_()
        return y


class TorchResNet(nn.Module):
    """Map NCHW images to the outputs of the four stages. `fc` is the ImageNet classifier."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _make_convolution(3, 64, 7, 2), nn.BatchNorm2d(64)
        channels = 64
        for stage, count in enumerate(BLOCK_COUNTS[depth]):
            layer = nn.Sequential()
            for index in range(count):
                stride = 2 if stage and not index else 1
                block = Block(channels, 64 << stage, stride, bottleneck=depth >= 50)
                layer.append(block)
                channels = block.outputs
            self.add_module(f"layer{stage + 1}", layer)
        self.fc = nn.Linear(channels, 1000)

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        maps = [functional.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)]
        for stage in range(1, 5):
            maps.append(self.get_submodule(f"layer{stage}")(maps[-1]))
        return maps[1:]


def load_pretrained(depth: int) -> TorchResNet:
    """Return the network with timm's `a1_in1k` weights, in inference mode."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = TorchResNet(depth)
    model.load_state_dict(
        load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))
    )
    return model.eval()
