"""What stands between our kernels and XLA. It knows only arrays and jaxprs."""
