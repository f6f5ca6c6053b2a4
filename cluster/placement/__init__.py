"""Where replicas go: the kinds of hardware, each deployment's needs, and the seats on nodes."""
