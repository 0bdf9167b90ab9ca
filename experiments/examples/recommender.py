"""A recommender with late clicks, a new item and a restart.

python experiments/examples/recommender.py
"""

import heapq
import json
import tempfile
from pathlib import Path

import numpy as np

import ensemble_torch as et

VISITS = 3000
# Each item's log-odds of a click, in a visitor's two traits and a constant. The last comes later.
APPEAL = np.array([[1.5, 0.0, -3.0], [-1.5, 0.0, -3.0], [0.0, -1.5, -3.0], [0.0, 1.5, -1.0]])


def serve(folder: Path, visits: int = VISITS, restart: bool = True) -> list[int]:
    """The item shown at each visit."""
    world = np.random.default_rng(0)
    agent = et.EnsembleSampling(et.MLPHead(features=2, arms=3), likelihood="bernoulli", seed=0)
    waiting: list[list] = []  # A heap of [when it is known, the decision's JSON, the click].
    shown = []
    for now in range(visits):
        if now == visits // 3:
            agent.add_arm()
        if now == visits // 2 and restart:  # Two files hold all that the next process needs.
            agent.save(folder / "shop.agent")
            (folder / "waiting.json").write_text(json.dumps(waiting))
            agent = et.load(folder / "shop.agent")
            waiting = json.loads((folder / "waiting.json").read_text())

        visitor = world.normal(size=2)
        decision = agent.act(visitor)
        shown.append(decision.action)
        clicked = bool(world.logistic() < APPEAL[decision.action] @ [*visitor, 1])
        heapq.heappush(waiting, [now + int(world.integers(50)), decision.to_json(), clicked])

        while waiting and waiting[0][0] <= now:  # Clicks and timeouts come late, out of order.
            _, stored, clicked = heapq.heappop(waiting)
            agent.update(et.Decision.from_json(stored), clicked)
    return shown


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        shown = serve(Path(folder))
    for start in range(0, VISITS, 500):
        counts = np.bincount(shown[start : start + 500], minlength=len(APPEAL))
        print(f"visits {start:4} to {start + 499:4}: each item shown {counts} times")


if __name__ == "__main__":
    main()
