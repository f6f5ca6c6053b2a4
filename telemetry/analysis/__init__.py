"""Reading trace files back. It runs in the `foredraft` command, and in the tasks that search each node."""
