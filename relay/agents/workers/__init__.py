"""Taking a pool's prompts, and running a turn for each."""
