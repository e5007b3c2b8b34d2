"""What clients compute: data, models and training, built in or the user's."""
