"""Time awkward inputs and the remaining public functions through each interface, and rank the gaps to the peers."""

from ..harness import command, workers
from .cases import catalogue
from .ranking import ranking

if __name__ == "__main__":
    options = command.parse_jobs(__doc__, catalogue)
    workers.configure(options.threads, preload=["pandas", "sklearn.decomposition"])
    command.benchmark("Interfaces", catalogue, options, ranking)
