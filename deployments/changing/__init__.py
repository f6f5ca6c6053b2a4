"""Changing a running application while restarting the least. It runs in `foredraft apply`."""
