"""What clients compute: the papers' data, model and training step."""
