"""Non-max suppression."""
