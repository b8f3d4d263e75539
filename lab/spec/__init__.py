"""From a file to a validated spec: read, override, upgrade older dialects, resolve."""
