"""The run folder: every format, its reader, its writer and its migrations."""
