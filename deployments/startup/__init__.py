"""Checking a config and building its application. It runs in `serve run`, or in Serve's build task.

`builder` is the entry. It finds the cluster's `nodes`, lets `refusal` run the checks of `preflight` and
`vetting`, and binds each deployment with its `serve_options`. `planning` serves `foredraft plan`.
"""
