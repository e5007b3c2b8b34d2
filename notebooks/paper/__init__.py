"""What several notebooks share, and the commands that run them."""
