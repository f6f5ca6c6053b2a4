"""Reading and checking checkpoints. It runs in the builder, the command and each replica."""
