"""Sorts customers' messages with five LoRA adapters on one language model, beside one adapter.

It needs `pip install '.[lora]'`. The messages were written and labelled by a language model.
"""

from pathlib import Path

import pandas as pd
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import ensemble_torch as et


class Classifier(nn.Module):
    def __init__(self, name: str, classes: int) -> None:
        super().__init__()
        adapters = LoraConfig(target_modules=["query", "value"])  # peft freezes the rest.
        self.encoder = get_peft_model(AutoModel.from_pretrained(name), adapters)
        self.head = nn.Linear(self.encoder.config.hidden_size, classes)

    def forward(self, words: Tensor, mask: Tensor) -> Tensor:
        states = self.encoder(input_ids=words, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def accuracies(seed: int, name: str = "sentence-transformers/all-MiniLM-L6-v2") -> list[float]:
    """The ensemble's and the one adapter's, on the half of the messages that they did not learn."""
    table = pd.read_csv(Path(__file__).with_name("messages.csv")).sample(frac=1, random_state=seed)
    tokens = AutoTokenizer.from_pretrained(name)([*table.text], padding=True, return_tensors="pt")
    x, y = (tokens.input_ids, tokens.attention_mask), torch.tensor(table.queue.factorize()[0])
    rows, classes, nll = len(y) // 2, table.queue.nunique(), nn.CrossEntropyLoss(reduction="none")
    torch.manual_seed(seed)
    ensemble = et.nn.Ensemble(lambda: Classifier(name, classes), members=5, seed=seed)
    single = Classifier(name, classes)
    models = nn.ModuleList([ensemble, single]).train()
    optimizer = torch.optim.Adam([w for w in models.parameters() if w.requires_grad], lr=0.002)
    for _ in range(10):
        for ids in torch.randperm(rows).split(12):
            batch = [part[ids] for part in x]
            optimizer.zero_grad()
            ensemble.loss(ensemble(*batch), y[ids], ids, rows, nll).backward()
            nll(single(*batch), y[ids]).mean().backward()
            optimizer.step()
    with torch.no_grad():
        members, alone = (model.eval()(*x).softmax(-1) for model in models)
    return [(p.argmax(1) == y)[rows:].float().mean().item() for p in (members.mean(0), alone)]


if __name__ == "__main__":
    runs = pd.DataFrame([accuracies(seed) for seed in range(5)], columns=["ensemble", "one"])
    print(runs.agg(["mean", "sem"]).round(3))
