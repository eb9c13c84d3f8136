"""The script that reproduces a denial."""
