"""A kernel and its reference as objects: sending them, hashing them, and their autotuners."""
