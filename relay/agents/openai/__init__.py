"""A model behind OpenAI's Chat Completions API as a pool's agent."""
