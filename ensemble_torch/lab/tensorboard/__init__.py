"""Charts for TensorBoard."""
