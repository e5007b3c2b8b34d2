"""Every strategy on the same fleets, data and seeds."""
