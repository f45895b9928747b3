"""Primitives, levels, storages and `Tensor`: what every operator and transform builds on."""
