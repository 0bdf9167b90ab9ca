"""`python -m ensemble_torch` is the `ensemble-torch` command."""

import sys

from ensemble_torch.lab.cli import main

if __name__ == "__main__":
    sys.exit(main())
