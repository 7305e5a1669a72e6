"""The networks of models/ in plain PyTorch. tests/models checks that the two agree."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from .workloads import CLASSES


def _named(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def _conv(before: int, after: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(before, after, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def _shortcut(before: int, after: int, stride: int) -> nn.Module | None:
    if before == after and stride == 1:
        return None
    return nn.Sequential(_conv(before, after, 1, stride), nn.BatchNorm2d(after))


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(before, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3), nn.BatchNorm2d(width)
        self.downsample = _shortcut(before, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        main = self.bn1(self.conv1(x)).relu_()
        main = self.bn2(self.conv2(main))
        return main.add_(x if self.downsample is None else self.downsample(x)).relu_()


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        after = width * self.expansion
        self.conv1, self.bn1 = _conv(before, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _conv(width, after, 1), nn.BatchNorm2d(after)
        self.downsample = _shortcut(before, after, stride)

    def forward(self, x: Tensor) -> Tensor:
        main = self.bn1(self.conv1(x)).relu_()
        main = self.bn2(self.conv2(main)).relu_()
        main = self.bn3(self.conv3(main))
        return main.add_(x if self.downsample is None else self.downsample(x)).relu_()


def _resnet_body(
    block: type[BasicBlock | Bottleneck], stem_width: int, depths: Sequence[int]
) -> dict[str, nn.Module]:
    layers = {}
    channels = stem_width
    for group, depth in enumerate(depths):
        width = stem_width << group
        blocks = []
        for index in range(depth):
            blocks.append(block(channels, width, stride=2 if group > 0 and index == 0 else 1))
            channels = width * block.expansion
        layers[f"layer{group + 1}"] = nn.Sequential(*blocks)
    return layers | {
        "avgpool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(channels, CLASSES),
    }


def lenet() -> nn.Module:
    return _named(
        conv1=nn.Conv2d(3, 6, 5),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(6, 16, 5),
        pool2=nn.MaxPool2d(2),
        reshape=nn.Flatten(),
        fc1=nn.Linear(400, 120),
        fc2=nn.Linear(120, 84),
        fc3=nn.Linear(84, CLASSES),
    )


def convnet() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in ((3, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2)):
        conv = nn.Conv2d(before, after, 3, stride, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, CLASSES))


def resnet20() -> nn.Module:
    return _named(
        conv1=_conv(3, 16, 3),
        bn1=nn.BatchNorm2d(16),
        relu=nn.ReLU(inplace=True),
        **_resnet_body(BasicBlock, 16, (3, 3, 3)),
    )


def resnet50() -> nn.Module:
    return _named(
        conv1=_conv(3, 64, 7, stride=2),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, stride=2, padding=1),
        **_resnet_body(Bottleneck, 64, (3, 4, 6, 3)),
    )


def mobilenet_v3_small() -> nn.Module:
    import torchvision  # Slow to import.

    network: nn.Module = torchvision.models.mobilenet_v3_small(num_classes=CLASSES)
    return network


NETWORKS = {
    each.__name__: each for each in (lenet, convnet, resnet20, resnet50, mobilenet_v3_small)
}
