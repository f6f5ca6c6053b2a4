"""The Target replica: the Serve process that starts a vLLM engine and passes requests to it."""
