"""Tables as people save them, read and checked as bandit problems."""

from ensemble_torch.lab.tables.environments import RiskyMushroomEnvironment, TableEnvironment

__all__ = ["RiskyMushroomEnvironment", "TableEnvironment"]
