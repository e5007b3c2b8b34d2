"""Running experiments, storing them, and sweeping over them."""
