"""Tables as people save them, read and checked as bandit problems."""

from ensemble_torch.lab.read_options import ReadOptions as ReadOptions
from ensemble_torch.lab.read_options import add_read_flags as add_read_flags
from ensemble_torch.lab.read_options import read_options as read_options
from ensemble_torch.lab.tables.environments import RiskyMushroomEnvironment, TableEnvironment

__all__ = ["RiskyMushroomEnvironment", "TableEnvironment"]
