import gc
import os

# Tests run in parallel processes on tiny tensors, where more threads only wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """Spares the garbage collector the imported libraries' objects, which never go."""
    gc.freeze()
