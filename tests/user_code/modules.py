"""PyTorch modules, as users write them."""

import torch
from torch import nn
from torch.nn import functional


def mlp(input_shape, num_classes):
    inputs = torch.Size(input_shape).numel()
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 8), nn.ReLU(), nn.Linear(8, num_classes))


def noisy(input_shape, num_classes, norm=True):
    middle = [nn.Linear(49, 8), *[nn.BatchNorm1d(8)] * norm, nn.Tanh(), nn.Dropout(0.2)]
    return nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), *middle, nn.Linear(8, num_classes))


class Cnn(nn.Module):
    def __init__(self, input_shape, num_classes=10):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(input_shape[0], 4, 5, 3), nn.BatchNorm2d(4)
        self.drop, self.out = nn.Dropout2d(0.25), nn.LazyLinear(num_classes)

    def forward(self, x):
        x = self.drop(self.norm(self.conv(x)).relu())
        return functional.log_softmax(self.out(x.view(len(x), -1)), 1)


class Lstm(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.embed = nn.Embedding(12, 5).requires_grad_(False)
        self.lstm = nn.LSTM(5, 6, num_layers=2, dropout=0.1, batch_first=True)
        self.out = nn.Linear(6, num_classes)

    def forward(self, ids):
        return self.out(self.lstm(self.embed(ids))[0])


class Transformer(nn.Module):
    """Its output layer is its embedding, and its mask a constant buffer of infinities."""

    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.embed, self.out = nn.Embedding(num_classes, 8), nn.Linear(8, num_classes)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.out.weight = self.embed.weight
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(*input_shape))

    def forward(self, ids):
        return self.out(self.block(self.embed(ids), self.mask))


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = (
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        self.relu, self.downsample = nn.ReLU(inplace=True), nn.Identity()
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(before, after, 1, stride), nn.BatchNorm2d(after)
            )

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.downsample(x)
        return self.relu(out)


def resnet(shape, classes):
    stem = nn.Conv2d(shape[0], 4, 7, 2, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, classes)
    return nn.Sequential(*stem, Block(4, 4), Block(4, 8), *head)
