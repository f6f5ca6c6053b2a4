"""The readers of the files that commands take: configs, prompts, sweeps, arrivals and a saved status.

A new reader opens its file with `files.reading`, and reads a CSV with `tables.read_rows`.
"""
