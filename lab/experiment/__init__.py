"""The hierarchy: sessions, a trial of them, a search or a study of trials, and the run that holds any of these."""
