"""One timer, one float64 oracle and the workloads, under `bench`, the report and the tuner."""
