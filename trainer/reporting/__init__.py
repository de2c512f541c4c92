"""What the user sees: the console, the logs and the report."""
