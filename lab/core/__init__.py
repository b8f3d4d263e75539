"""What every other package builds on: errors, options, the registry, state and child processes."""
