"""Describing a call of a guard, and its class."""
