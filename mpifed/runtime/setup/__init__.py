"""From settings to a job: every check, the data, the model and the results folder."""
