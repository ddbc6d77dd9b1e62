"""Published weights, and the only imports of the hub's packages."""
