"""A CNN on 8 x 8 digits, in the form of Flower's PyTorch quickstart."""
