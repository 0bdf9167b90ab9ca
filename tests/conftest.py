import os

# Tests run in parallel processes on tiny tensors, where more threads only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
