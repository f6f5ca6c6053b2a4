"""The readers of the files that commands take: configs, prompts, sweeps and arrivals."""
