"""The workloads of private_workloads.py in PyTorch, stepped plainly and with Opacus.

Opacus refuses tied weights under ghost clipping, so its decoder has an output layer of its own.
"""

import copy
from collections.abc import Callable

import opacus
import torch
from private_workloads import BATCH_SIZES, HEADS, VOCABULARY, WIDTH, data
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.causal, self.norm = causal, nn.LayerNorm(WIDTH)
        self.inputs = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.output = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        heads = (layer(normed).unflatten(2, (HEADS, -1)).transpose(1, 2) for layer in self.inputs)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=self.causal)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, causal: bool, layers: int, length: int, outputs: int) -> None:
        super().__init__()
        self.causal = causal
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(length, WIDTH)
        self.blocks = nn.Sequential(*(Block(causal) for _ in range(layers)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, outputs, bias=not causal)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
        x = self.blocks(self.tokens(tokens) + self.positions(positions))
        return self.head(x if self.causal else x.mean(1))


def model_of(name: str) -> nn.Module:
    if name == "mlp":
        hidden = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(1024, 10))
    if name == "cnn":
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 8, 2, padding=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
            *(nn.Conv2d(16, 32, 4, 2), nn.Tanh(), nn.MaxPool2d(2, 1)),
            *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
        )
    if name == "encoder":
        return Transformer(causal=False, layers=2, length=32, outputs=10)
    return Transformer(causal=True, layers=4, length=64, outputs=VOCABULARY)


def steps(name: str, rate: float, clip_norm: float, noise: float) -> dict[str, Callable[[], None]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y = (torch.tensor(a, device=device) for a in data(name, BATCH_SIZES[name]))
    x = x.movedim(3, 1).contiguous() if name == "cnn" else x

    def stepper(
        model: nn.Module, optimizer: torch.optim.Optimizer, loss: Callable, **options: torch.Size
    ) -> Callable[[], None]:
        def step() -> None:
            optimizer.zero_grad()
            logits = model(x)
            loss(logits.flatten(0, -2), y.flatten(), **options).backward()
            optimizer.step()
            next(model.parameters()).flatten()[0].item()  # Waits for the device.

        return step

    plain = model_of(name).to(device)
    model = copy.deepcopy(plain)
    *private, _ = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), rate),
        criterion=nn.CrossEntropyLoss(),
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), len(x)),
        noise_multiplier=noise,
        max_grad_norm=clip_norm,
        poisson_sampling=False,
        grad_sample_mode="ghost",
    )
    options = {"shape": torch.Size([*y.shape, VOCABULARY])} if name == "decoder" else {}
    return {
        "plain": stepper(plain, torch.optim.SGD(plain.parameters(), rate), nn.CrossEntropyLoss()),
        "private": stepper(*private, **options),
    }
