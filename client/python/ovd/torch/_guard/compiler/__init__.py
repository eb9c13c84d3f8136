"""A guard under torch.compile."""
