"""Experiment files, tables, logs, TensorBoard and the command line."""
