"""Loading and running programs in this process."""
