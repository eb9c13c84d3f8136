"""Deciding, in the job, what serves each call of a guard."""
