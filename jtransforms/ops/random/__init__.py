"""Random numbers, on `jax.random`."""
