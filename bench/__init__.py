"""lossd's benchmarks. Run them with `./run bench`; docs/performance.md has the method."""
