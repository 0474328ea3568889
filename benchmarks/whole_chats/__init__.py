"""Whole chats, as `useChat` runs them, on the relay and on what people use in its place."""
