"""OpenAI's Responses API. A conversation is a session, and a response is a turn up to its next pause."""
