"""Playing an experiment as jobs, here or on workers."""
