"""The readers of the files that commands take: configs, prompts, sweeps, arrivals and a saved status."""
