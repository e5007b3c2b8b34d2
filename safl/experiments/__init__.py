"""A run's settings, and the parts that are built from them."""
