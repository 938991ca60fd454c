"""Times a GRPO step of jaxrl beside TRL's. Run `python -m benchmarks --help`."""
