"""Search: a scan of one caller's chats, whose text each replica caches. There is no index."""
