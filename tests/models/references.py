"""The built-in models that torchvision and bench/peers lack, in ordinary PyTorch."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import DenseNet


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def densenet100():
    model = DenseNet(12, (16, 16, 16), num_init_features=24, num_classes=10)
    model.features.conv0 = nn.Conv2d(3, 24, 3, padding=1, bias=False)
    del model.features.norm0, model.features.relu0, model.features.pool0
    return model


def mnist_small():
    return named(
        conv1=nn.Conv2d(3, 16, 3, padding=1),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(16, 32, 3, padding=1),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        fc1=nn.Linear(2048, 128),
        relu3=nn.ReLU(),
        fc2=nn.Linear(128, 10),
    )


def mnist_dropout():
    return named(
        conv1=nn.Conv2d(3, 32, 3),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(32, 64, 3),
        relu2=nn.ReLU(),
        pool=nn.MaxPool2d(2),
        dropout1=nn.Dropout(0.25),
        flatten=nn.Flatten(),
        fc1=nn.Linear(12544, 128),
        relu3=nn.ReLU(),
        dropout2=nn.Dropout(0.5),
        fc2=nn.Linear(128, 10),
    )


def convolution_stack(pools):
    layers = {}
    for place in range(1, 151):
        if place in pools:
            layers[f"pool{place}"] = nn.MaxPool2d(2)
        else:
            layers[f"conv{place}"] = nn.Conv2d(32 if layers else 3, 32, 5, padding=2)
            layers[f"relu{place}"] = nn.ReLU()
    return layers | {"output": nn.Conv2d(32, 10, 5, padding=2), "sigmoid": nn.Sigmoid()}


def pixelnet():
    return named(**convolution_stack(pools=()))


def framenet():
    layers = convolution_stack(pools=(50, 100, 150))
    return named(**layers, average=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())


class TransformerBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(128), nn.LayerNorm(128)
        self.qkv, self.projection = nn.Linear(128, 384), nn.Linear(128, 128)
        self.fc1, self.fc2 = nn.Linear(128, 512), nn.Linear(512, 128)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).chunk(3, dim=2)
        query, key, value = (part.unflatten(2, (4, 32)).transpose(1, 2) for part in parts)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.dropout(self.projection(heads.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.fc2(F.gelu(self.fc1(self.norm2(x)))))


class GptTiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 128)
        self.embedding.positions = nn.Parameter(torch.randn(32, 128))
        self.dropout = nn.Dropout(0.1)
        self.blocks = nn.Sequential(*(TransformerBlock() for _ in range(4)))
        self.norm = nn.LayerNorm(128)
        self.head = nn.Linear(128, 10, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens) + self.embedding.positions[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(self.dropout(x)))).transpose(1, 2)
