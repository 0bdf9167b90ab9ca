"""`ensemble-torch verify`"""

import argparse

HELP = "check that members follow the paper's closed-form update"

_TOLERANCES = {"closed-form": 1e-10, "newton": 1e-8, "last-layer": 1e-8}
_LAYERS = 1e-10
_ADAM_STEPS = (1, 10, 100)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="of the problem and the members")


def run(args: argparse.Namespace) -> int:
    from ensemble_torch.heads import MLPHead
    from ensemble_torch.solvers import Adam
    from ensemble_torch.theory import layers
    from ensemble_torch.theory.equivalence import verify

    print("Largest differences from the NumPy reference, given its anchors and perturbations\n")
    print(f"{'solver':<13}{'weights':>9}{'predictions':>13}{'gradient':>10}{'other actions':>15}")
    verdicts = []
    for solver, tolerance in _TOLERANCES.items():
        head = MLPHead(4, 3, hidden=(16,)) if solver == "last-layer" else None
        found = verify(head, solver, seed=args.seed)
        verdicts.append(found.within(tolerance))
        print(
            f"{solver:<13}{found.weights:>9.1e}{found.predictions:>13.1e}{found.gradient:>10.1e}"
            f"{found.actions:>15}   {_said(verdicts[-1], tolerance)}"
        )
    print("\nThe last row is the last layers of five networks, each on its own hidden layer.")
    print(f"\n{'module':<32}{'weights':>9}{'predictions':>13}")
    for name, check in (
        ("nn.ExactLinear", layers.exact_linear),
        ("nn.Ensemble, by torch.optim.SGD", layers.trained_ensemble),
    ):
        weights, predictions = check(args.seed)
        verdicts.append(weights <= _LAYERS and predictions <= _LAYERS)
        print(f"{name:<32}{weights:>9.1e}{predictions:>13.1e}   {_said(verdicts[-1], _LAYERS)}")
    print("\nAdam approaches the same members as it gets more steps\n")
    print("steps a round   final weights")
    gaps = []
    for steps in _ADAM_STEPS:
        gaps.append(verify(solver=Adam(steps=steps), steps=30, seed=args.seed).final_weights)
        print(f"{steps:>13}{gaps[-1]:>16.1e}")
    verdicts.append(gaps == sorted(gaps, reverse=True))
    print("\nPASSED" if all(verdicts) else "\nFAILED")
    return 0 if all(verdicts) else 1


def _said(passed: bool, tolerance: float) -> str:
    return f"{'within' if passed else 'BEYOND'} {tolerance:g}"
