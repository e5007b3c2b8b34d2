"""One strategy a file: who is sent work, when to aggregate, and how to merge."""
