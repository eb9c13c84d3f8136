"""The checks of a trial, which run in a worker."""
