"""feedline's benchmarks. Run them with `make bench`; `bench.harness` tells how to write one."""
