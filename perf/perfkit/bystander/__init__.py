"""The benchmark of perf/bystander."""
