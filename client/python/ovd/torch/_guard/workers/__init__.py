"""The fork server and its workers, and the job's side of them."""
