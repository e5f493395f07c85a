"""The parts of the benchmark. Each prints its figures and records its targets."""
