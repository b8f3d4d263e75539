"""Sessions, trials and searches, and the run folder that they write."""
