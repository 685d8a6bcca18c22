"""Running a `%%remote` cell: planning its inputs, submitting it, and applying its results."""
