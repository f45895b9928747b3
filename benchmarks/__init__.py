"""A package, so that it comes before the `benchmarks` that Opacus installs."""
