"""Records ttach's answers for `test_views.py`. It needs only `torch`, `ttach` and NumPy."""

from pathlib import Path

import numpy as np
import torch
import ttach

rng = np.random.default_rng(0)
x, kernel = rng.random((2, 8, 8, 2), np.float32), rng.normal(size=(3, 3, 2, 3)).astype("float32")


class Network(torch.nn.Module):
    def forward(self, images):
        weights = torch.tensor(kernel).permute(3, 2, 0, 1)
        return torch.tanh(torch.nn.functional.conv2d(images, weights, padding=1))


views = {
    "mirror": [ttach.HorizontalFlip()],
    "both flips": [ttach.HorizontalFlip(), ttach.VerticalFlip()],
    "turns": [ttach.Rotate90([0, 90, 180, 270])],
    "symmetries": ttach.aliases.d4_transform().aug_transforms,
    "scales": [ttach.HorizontalFlip(), ttach.Scale([0.5, 1, 2], "bilinear", align_corners=False)],
}
answers = {
    name: ttach.SegmentationTTAWrapper(Network(), ttach.Compose(parts))(
        torch.tensor(x).permute(0, 3, 1, 2)
    ).permute(0, 2, 3, 1)
    for name, parts in views.items()
}
np.savez(Path(__file__).with_name("ttach.npz"), x=x, kernel=kernel, **answers)
