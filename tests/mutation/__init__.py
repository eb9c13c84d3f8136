"""Measures trials by the share of harmful mutants that they deny: docs/internals/mutation.md."""
