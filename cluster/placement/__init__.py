"""Where replicas go: the kinds of hardware, what each deployment needs, and the node that each gets."""
