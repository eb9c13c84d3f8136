"""Checking a sample of a guard's live calls, in the job."""
