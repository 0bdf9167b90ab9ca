"""The curves, tables and plots of a run folder."""
