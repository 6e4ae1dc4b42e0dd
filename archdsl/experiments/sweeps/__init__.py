"""A grid of runs: `plan` checks and costs it, and `dispatch` hands what is left to a `worker` on each device."""
