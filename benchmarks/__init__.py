"""Speed and calibration, measured from the root of a checkout. Each command prints Markdown, and has ``--help``.

    python -m benchmarks              Every speed and memory target, beside the peers.
    python -m benchmarks.interfaces   Awkward inputs through each interface, the worst gap first.
    python -m benchmarks.device       Answers and times on a GPU. With --cpu, on the CPU.
    python -m benchmarks.calibration  Coverage of intervals, and the size of tests.

The peers are scikit-learn, statsmodels, cca-zoo, semopy, and R with jsonlite, psych, GPArotation and lavaan.
One that is not installed is skipped, with a note.
"""
