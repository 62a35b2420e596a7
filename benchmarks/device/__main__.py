"""``python -m benchmarks.device``. Its workers need functions that they can import."""

from .command import main

if __name__ == "__main__":
    main()
