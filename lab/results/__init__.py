"""Reads run folders, and says what their numbers show. It runs no code of a run, and draws nothing."""
