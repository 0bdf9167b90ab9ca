"""What a policy would have earned, estimated from a log of another policy's decisions."""

from ensemble_torch.lab.logs.estimators import Estimate
from ensemble_torch.lab.logs.evaluation import Evaluation, evaluate

__all__ = ["Estimate", "Evaluation", "evaluate"]
