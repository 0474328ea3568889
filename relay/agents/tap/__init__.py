"""`relay tap`: records what passes between an editor and its agent."""
