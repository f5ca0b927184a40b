"""What makes JAX programs quick to compile and quick to run."""
