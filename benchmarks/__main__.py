"""Time jaxmv beside its peers on every speed and memory target, and check that its optimum is as good."""

from .harness import command, report, workers
from .targets import catalogue

if __name__ == "__main__":
    options = command.parse_jobs(__doc__, catalogue)
    workers.configure(options.threads)
    command.benchmark("Benchmarks", catalogue, options, report.against_targets)
