"""An agent's model: its loss, the solvers that minimise it, and the search for its settings."""
