"""Changing a running application while restarting the least. It runs in `foredraft apply`.

`running` reads the application from Serve. `planning` builds the new config, and decides from the
`differences` and the `room` what restarts and in which order. `applying` hands that to Serve and sees it
through, and `replaced` keeps what it takes to go back. All of them handle Serve's deployments through
`versions`. `printing` is the other route, for those who deploy from git: a Serve config that changes in
place.
"""
