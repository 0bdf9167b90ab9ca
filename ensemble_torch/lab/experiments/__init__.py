"""What an experiment is: its file, its sweep, its checks and its folder."""
