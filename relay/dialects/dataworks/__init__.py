"""The DataWorks API: its requests, their signatures, and its streams."""
