"""A trial's cases, their inputs, and the memory that those lie in."""
