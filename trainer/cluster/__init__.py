"""Several processes as one job. In these modules a *host* is one process."""
