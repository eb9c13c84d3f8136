"""The report of what ovd did for a job, for people to read."""
