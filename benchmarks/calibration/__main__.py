"""Simulate how often 95% intervals cover the truth, and how often tests at the 5% level reject a true null."""

from ..harness import command, workers
from .report import catalogue, sections

if __name__ == "__main__":
    options = command.parse(__doc__, catalogue())
    workers.configure(options.threads)
    command.publish("Calibration", sections(options.chosen, 20 if options.quick else 1000), options, peers=False)
