"""A small two-window CNN, and a recipe with which it learns in seconds."""

import torch
from torch import nn


class TwoWindows(nn.Module):
    def __init__(self, channels, outputs=1):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels, 16, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(16, 16, 3, padding=1),
                nn.ReLU(),
                nn.AdaptiveAvgPool2d(1),
                nn.Flatten(),
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, outputs))

    def forward(self, small, large):
        return self.head(torch.cat([self.branches[0](small), self.branches[1](large)], dim=1))


def trained(build, arrays, target, seed=0, epochs=60, batch=32, loss=nn.functional.mse_loss):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    net, arrays, target = build(), list(map(torch.as_tensor, arrays)), torch.tensor(target)
    target = target.float() if target.is_floating_point() else target
    optimiser = torch.optim.AdamW(net.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        for rows in torch.randperm(len(target)).split(batch):
            optimiser.zero_grad()
            loss(net(*(array[rows] for array in arrays)), target[rows]).backward()
            optimiser.step()
        schedule.step()
    return net.eval()
