"""The Serve deployments and the application that wires them."""
