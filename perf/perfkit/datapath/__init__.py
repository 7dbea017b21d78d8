"""The data path benchmark behind perf/bench."""
