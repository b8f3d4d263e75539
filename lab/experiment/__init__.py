"""The hierarchy: sessions, a trial of them, a search of trials, and the run that holds any of these."""
