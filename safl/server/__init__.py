"""The one server loop, which every strategy runs on."""
