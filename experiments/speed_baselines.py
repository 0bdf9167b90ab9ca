"""What `speed.py` compares with. Each function does some steps and returns how many."""

from collections.abc import Callable

import numpy as np
import torch


def linear_problem(
    rng: np.random.Generator, shape: tuple[int, int] = (100, 10)
) -> tuple[np.ndarray, np.ndarray]:
    """Actions on the unit sphere, by default 100 in 10 dimensions, and θ."""
    actions = rng.normal(size=shape)
    return actions / np.linalg.norm(actions, axis=1, keepdims=True), rng.normal(size=shape[1])


def numpy_loop(runs: int = 100, steps: int = 1000, members: int = 30) -> int:
    """Ensemble sampling one run at a time, with a rank-one update and no logging."""
    rng = np.random.default_rng(0)
    for _ in range(runs):
        actions, theta = linear_problem(rng)
        means = actions @ theta
        thetas, cov, best, regret = rng.normal(size=(members, 10)), np.eye(10), means.max(), 0.0
        for _ in range(steps):
            choice = (actions @ thetas[rng.integers(members)]).argmax()
            action, reward = actions[choice], means[choice] + rng.normal()
            direction = cov @ action
            gain = direction / (1 + action @ direction)
            thetas += np.outer(reward + rng.normal(size=members) - thetas @ action, gain)
            cov -= np.outer(gain, direction)
            regret += best - means[choice]
    return runs * steps


def numpy_on_actions(actions: np.ndarray, steps: int, is_thompson: bool) -> int:
    """One run of ensemble sampling with ten members, or of Thompson sampling, on these actions."""
    rng, size = np.random.default_rng(0), actions.shape[1]
    means, cov = actions @ rng.normal(size=size), np.eye(size)
    thetas = np.zeros((1, size)) if is_thompson else rng.normal(size=(10, size))
    for _ in range(steps):
        theta = thetas[rng.integers(len(thetas))]
        if is_thompson:
            theta = theta + np.linalg.cholesky(cov) @ rng.normal(size=size)
        choice = (actions @ theta).argmax()
        action, reward = actions[choice], means[choice] + rng.normal()
        targets = reward if is_thompson else reward + rng.normal(size=10)
        direction = cov @ action
        gain = direction / (1 + action @ direction)
        thetas += np.outer(targets - thetas @ action, gain)
        cov -= np.outer(gain, direction)
    return steps


def numpy_linucb(xs: np.ndarray, means: np.ndarray) -> int:
    """LinUCB with a model for each arm, whose inverse follows by Sherman and Morrison's formula."""
    features, arms = xs.shape[1], means.shape[1]
    inverses, sums = np.tile(np.eye(features), (arms, 1, 1)), np.zeros((arms, features))
    for x, mean in zip(xs, means, strict=True):
        directions = inverses @ x
        arm = ((directions * sums).sum(1) + np.sqrt(directions @ x)).argmax()
        inverses[arm] -= np.outer(directions[arm], directions[arm] / (1 + directions[arm] @ x))
        sums[arm] += mean[arm] * x
    return len(xs)


def peer_regressor(steps: int = 6000) -> int:
    """Thompson sampling on bayesianbandits' regressor alone."""
    from bayesianbandits import NormalRegressor

    rng = np.random.default_rng(0)
    actions, theta = linear_problem(rng)
    model = NormalRegressor(alpha=1.0, beta=1.0, random_state=0)
    for _ in range(steps):
        action = actions[[model.sample(actions).argmax()]]
        model.partial_fit(action, action @ theta + rng.normal())
    return steps


def peer_agent(steps: int = 1000) -> int:
    """bayesianbandits' agent for candidate actions under one shared linear model."""
    import bayesianbandits as bb

    rng = np.random.default_rng(0)
    actions, theta = linear_problem(rng)
    agent = bb.LipschitzContextualAgent(
        arms=[bb.Arm(index) for index in range(len(actions))],
        policy=bb.ThompsonSampling(),
        arm_featurizer=bb.FunctionArmFeaturizer(lambda _, tokens: actions[tokens].T[None]),
        learner=bb.NormalRegressor(alpha=1.0, beta=1.0),
        random_seed=0,
    )
    context = np.ones((1, 1))
    for _ in range(steps):
        (choice,) = agent.pull(context)
        agent.update(context, np.array([actions[choice] @ theta + rng.normal()]))
    return steps


def perceptron(features: int, outputs: int, hidden: int = 64) -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(features, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, outputs)
    )


def separate_members(
    features: int, outputs: int, members: int, hidden: int = 64
) -> tuple[list[torch.nn.Module], list[torch.optim.Optimizer], list[list[torch.Tensor]]]:
    """Each member's module, optimiser and anchors."""
    nets = [perceptron(features, outputs, hidden) for _ in range(members)]
    optimisers = [torch.optim.Adam(net.parameters(), lr=0.01) for net in nets]
    return nets, optimisers, [[w.detach().clone() for w in net.parameters()] for net in nets]


def squared_distance(net: torch.nn.Module, anchors: list[torch.Tensor]) -> torch.Tensor:
    pairs = zip(net.parameters(), anchors, strict=True)
    return sum((weight - anchor).square().sum() for weight, anchor in pairs)


def list_of_modules(
    x: torch.Tensor, y: torch.Tensor, batches: torch.Tensor, hidden: int, anchored: bool = True
) -> Callable[[], int]:
    """Ten members learn perturbed targets, which are drawn beforehand and stored."""
    parts = separate_members(x.shape[1], y.shape[1], 10, hidden)
    perturbed = y + 0.5 * torch.randn(10, *y.shape)

    def work() -> int:
        for ids in batches:
            for net, optimiser, anchors, targets in zip(*parts, perturbed, strict=True):
                loss = torch.nn.functional.mse_loss(net(x[ids]), targets[ids])
                if anchored:
                    loss = loss + squared_distance(net, anchors) / len(x)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
        return len(batches)

    return work


def module_per_member(xs: np.ndarray, means: np.ndarray, members: int = 10) -> Callable[[], int]:
    """Neural ensemble sampling in plain PyTorch, with a module and an optimiser per member."""
    features, arms, steps = xs.shape[1], means.shape[1], len(xs)
    nets, optimisers, anchors = separate_members(features, arms, members)
    contexts = torch.tensor(xs, dtype=torch.float32)
    played, targets = torch.zeros(steps, 1, dtype=torch.long), torch.zeros(steps, members)

    def work() -> int:
        for step in range(steps):
            with torch.no_grad():
                action = int(nets[int(torch.randint(members, ()))](contexts[step]).argmax())
            played[step], targets[step] = action, means[step, action] + 0.1 * torch.randn(members)
            batch = torch.randint(step + 1, (32,))
            x, arm, target = contexts[batch], played[batch], targets[batch]
            for member, (net, optimiser) in enumerate(zip(nets, optimisers, strict=True)):
                error = net(x).gather(1, arm)[:, 0] - target[:, member]
                distance = squared_distance(net, anchors[member])
                optimiser.zero_grad()
                (error.square().mean() + 0.1 * distance / (step + 1)).backward()
                optimiser.step()
        return steps

    return work
