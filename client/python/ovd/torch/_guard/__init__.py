"""ovd.torch.guard. docs/internals/guards.md is the map of this package."""
