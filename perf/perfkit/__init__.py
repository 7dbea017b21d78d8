"""The benchmarks behind the scripts in perf/. All but `sweep` run in the lab."""
