"""A Flower Grid on a simulated clock, and the workers that compute its replies."""
