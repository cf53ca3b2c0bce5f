"""In stock PyTorch: the authors' step (ResNet-34, Mixup, N passes), and an epoch of `small`."""

import numpy as np
import torch
from torch import nn


def conv_norm(inputs, outputs, size, stride=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        first, second = conv_norm(inputs, outputs, 3, stride), conv_norm(outputs, outputs, 3)
        self.body = nn.Sequential(first, nn.ReLU(), second)
        self.skip = conv_norm(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.body(x) + self.skip(x))


def resnet34():
    widths = [64] + [64] * 3 + [128] * 4 + [256] * 6 + [512] * 3
    blocks = map(Block, widths, widths[1:])
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    net = nn.Sequential(conv_norm(3, 64, 3), nn.ReLU(), *blocks, *head)
    assert sum(p.numel() for p in net.parameters()) == 21_282_122
    return net


def optimizer_for(net):
    return torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)


def make_step(x, y, num_samples, tuned=False):
    """`tuned` is channels-last in bfloat16."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    net = resnet34().to(memory_format=layout)
    optimizer = optimizer_for(net)
    x, y = torch.from_numpy(x).permute(0, 3, 1, 2).contiguous(memory_format=layout), torch.tensor(y)
    rng, entropy = np.random.default_rng(0), nn.functional.cross_entropy

    def step():
        share, partner = rng.beta(1, 1), torch.randperm(len(x))
        mixed = (1 - share) * x + share * x[partner]
        with torch.autocast("cpu", torch.bfloat16, enabled=tuned):
            copies = (mixed + 0.01 * torch.randn_like(mixed) for _ in range(num_samples))
            logits = sum(map(net, copies)) / num_samples
            loss = (1 - share) * entropy(logits, y) + share * entropy(logits, y[partner])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def small():
    layers = [nn.Conv2d(3, 32, 2, 2, bias=False), nn.BatchNorm2d(32), nn.ReLU()]
    for inputs, width in (32, 64), (64, 128):
        conv, norm = conv_norm(inputs, width, 3)
        body = [part for _ in range(2) for part in (conv_norm(width, width, 3), nn.ReLU())]
        layers += [conv, nn.MaxPool2d(2), norm, nn.ReLU(), Residual(*body)]
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    assert sum(p.numel() for p in net.parameters()) == 463_690
    return net


def make_epoch(x, y, policy="float32"):
    """Channels last, which is PyTorch's faster layout, and with no augmentation to pay for."""
    net = small().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(net.parameters(), 0.005, weight_decay=0.05)
    x, y = torch.from_numpy(x).permute(0, 3, 1, 2), torch.tensor(y)

    def epoch():
        for rows in torch.randperm(len(x)).split(256):
            batch = (x[rows] / 255).contiguous(memory_format=torch.channels_last)
            with torch.autocast("cpu", torch.bfloat16, enabled=policy != "float32"):
                loss = nn.functional.cross_entropy(net(batch), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    return epoch
