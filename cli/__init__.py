"""The `foredraft` command.

Each sub-command has a module or a package of its own name, and `main` lists them. They share `inputs`, which
reads the user's files, and `output`, which prints text and writes pages. `load` is the load generator
of `bench` and `sweep`.
"""
