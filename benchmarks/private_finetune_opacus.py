"""The job of examples/private_sentences.py in PyTorch, with Opacus's own loader and optimizer.

The same layers are trained, with no dropout. Each physical batch is padded to its longest sentence.
"""

import time
import warnings
from collections.abc import Iterator

import opacus
import torch
import transformers
from opacus.utils.batch_memory_manager import BatchMemoryManager
from private_sentences import LEARNING_RATE, Sentences
from torch import nn

TRIAL_BATCH_SIZE = 128


class Classifier(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        self.bert = transformers.AutoModel.from_pretrained(
            name, add_pooling_layer=False, **no_dropout
        )
        self.bert.embeddings.requires_grad_(False)
        self.head = nn.Linear(self.bert.config.hidden_size, 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        is_real = tokens != 0
        rows = self.bert(tokens, attention_mask=is_real).last_hidden_state
        return self.head((rows * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True))


def collate(examples: list[tuple[torch.Tensor, torch.Tensor]]) -> list[torch.Tensor]:
    tokens, labels = zip(*examples, strict=True)
    return [nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.stack(labels)]


def steps(name: str, data: Sentences, batch_size: int, mode: str, at_once: int) -> Iterator[int]:
    """Yields after each step, with the number of its examples."""
    warnings.simplefilter("ignore", UserWarning)  # Of its random generator, and of its hooks.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, criterion = Classifier(name).to(device).train(), nn.CrossEntropyLoss()
    examples = list(zip(map(torch.tensor, data.tokens), torch.tensor(data.labels), strict=True))
    model, optimizer, *own_criterion, loader = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.Adam(
            (x for x in model.parameters() if x.requires_grad), LEARNING_RATE
        ),
        criterion=criterion,
        data_loader=torch.utils.data.DataLoader(examples, batch_size, collate_fn=collate),
        noise_multiplier=0.45,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    [criterion], count, has_stepped = own_criterion or [criterion], 0, []
    optimizer.original_optimizer.register_step_post_hook(lambda *_: has_stepped.append(True))
    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=at_once, optimizer=optimizer
    ) as batches:
        for tokens, labels in batches:
            optimizer.zero_grad()
            criterion(model(tokens.to(device)), labels.to(device)).backward()
            optimizer.step()
            count += len(labels)
            if has_stepped:
                next(model.parameters()).flatten()[0].item()  # Waits for the device.
                yield count
                count = 0
                has_stepped.clear()


def seconds_an_example(name: str, data: Sentences, mode: str, at_once: int) -> float:
    """In the second step on a few sentences, which are the same for all modes."""
    few = Sentences(data.tokens[:TRIAL_BATCH_SIZE] * 2, data.labels[:TRIAL_BATCH_SIZE].repeat(2))
    torch.manual_seed(0)
    run = steps(name, few, TRIAL_BATCH_SIZE, mode, at_once)
    next(run)
    start = time.perf_counter()
    count = next(run)
    return (time.perf_counter() - start) / count
