"""The built-in solvers. `ensemble_torch.solvers` has their public names."""
