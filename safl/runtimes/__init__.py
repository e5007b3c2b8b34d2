"""Where clients run: in process on a virtual clock, or on Flower's Ray simulation."""
