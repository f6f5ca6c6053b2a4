"""The drafter's end of remote drafting. It runs in a Drafter replica."""
