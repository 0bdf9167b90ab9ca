"""The agent that people put in their own programs: one run, with checked inputs."""
