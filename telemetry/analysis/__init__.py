"""Reading trace files back. It runs in the `foredraft` command."""
