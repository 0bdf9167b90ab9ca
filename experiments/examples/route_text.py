"""Routes customers' messages to queues, with a frozen language model as the members' backbone.

    pip install '.[text]'
    python experiments/examples/route_text.py [MESSAGES.csv] [--model NAME_OR_FOLDER]

The file has a column `text` and a column `queue`, and the agent hears only whether its choice was
right. The messages beside this program were written and labelled by a language model.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import ensemble_torch as et


class Pooled(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, **tokens: Tensor) -> Tensor:
        states, mask = self.encoder(**tokens).last_hidden_state, tokens["attention_mask"][..., None]
        return (states * mask).sum(1) / mask.sum(1).clamp(min=1)


def route(messages: pd.DataFrame, model: str, seed: int = 0) -> list[bool]:
    """Whether each message, in a random order, went to the right queue."""
    tokenizer = AutoTokenizer.from_pretrained(model)

    def tokens(text: str) -> dict[str, list[int]]:
        return tokenizer(text, padding="max_length", truncation=True, max_length=32)

    encoder, queues = Pooled(AutoModel.from_pretrained(model)), sorted(set(messages.queue))
    head = et.BackboneHead(encoder, arms=queues, example=tokens("One message"))
    agent, right = et.EnsembleSampling(head, seed=seed), []
    for message in messages.sample(frac=1, random_state=seed).itertuples():
        decision = agent.act(tokens(message.text))
        right.append(decision.arm == message.queue)
        agent.update(decision, right[-1])
    return right


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("messages", nargs="?", default=Path(__file__).with_name("messages.csv"))
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    args = parser.parse_args(argv)
    messages = pd.read_csv(args.messages, usecols=["text", "queue"], dtype=str, na_filter=False)
    right = pd.Series(route(messages, args.model))
    print(f"A random queue would be right for {1 / messages.queue.nunique():.0%} of the messages.")
    for name, half in (("first", right[: len(right) // 2]), ("second", right[len(right) // 2 :])):
        print(f"Right in the {name} half: {half.mean():.0%} ± {half.sem():.0%}")


if __name__ == "__main__":
    main()
