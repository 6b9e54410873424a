"""`python -m sentence_transformers.accelerated`, which is `st-accelerated` for launchers."""

from .cli import main

if __name__ == "__main__":
    main()
