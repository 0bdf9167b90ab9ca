"""Trains ten CNNs on eight of scikit-learn's digits. Do they disagree about the other two?"""

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import ensemble_torch as et


def cnn() -> nn.Module:
    body = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(144, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 8))


def compare(seed: int, board: SummaryWriter, epochs: int = 30) -> dict[str, float]:
    torch.manual_seed(seed)  # It picks the two unseen classes and the test rows too.
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, y = x.float().view(-1, 1, 8, 8) / 16, torch.randperm(10)[y]
    test, seen = torch.rand(len(y)) < 0.3, y < 8
    data = TensorDataset(*(column[seen & ~test] for column in (x, y, torch.arange(len(y)))))
    ensemble, single = models = nn.ModuleList([et.nn.Ensemble(cnn, seed=seed), cnn()])
    nll = nn.CrossEntropyLoss(reduction="none")
    optimizer = torch.optim.Adam(models.parameters(), lr=0.003)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for epoch in range(epochs):
        models.train()
        for images, labels, ids in DataLoader(data, batch_size=64, shuffle=True):
            optimizer.zero_grad()
            ensemble.loss(ensemble(images), labels, ids, rows=len(data), nll=nll).backward()
            nll(single(images), labels).mean().backward()
            optimizer.step()
        schedule.step()
        members, alone = (model.eval()(x[test]).detach().softmax(-1) for model in models)
        information = torch.special.entr(members.mean(0)) - torch.special.entr(members).mean(0)
        figures = {
            "AUROC/members' disagreement": roc_auc_score(~seen[test], information.sum(1)),
            "AUROC/one network's confidence": roc_auc_score(seen[test], alone.amax(1)),
        }
        for name, chances in (("ensemble", members.mean(0)), ("one network", alone)):
            figures[f"accuracy/{name}"] = (chances.argmax(1) == y[test])[seen[test]].numpy().mean()
        for name, value in figures.items():
            board.add_scalar(name, value, epoch)
    return figures


if __name__ == "__main__":
    runs = []
    for seed in range(10):
        with SummaryWriter(f"runs/unseen-digits/{seed}", purge_step=0) as board:
            runs.append(compare(seed, board))
    for name in runs[0]:
        std, mean = torch.std_mean(torch.tensor([run[name] for run in runs]))
        print(f"{name:32}{mean:.3f} ± {std / len(runs) ** 0.5:.3f}")
