-- Note an agent's context in a session's state, so that it expires and is deleted with the session.
--
-- KEYS: state. ARGV: the context.

if redis.call('HEXISTS', KEYS[1], 'tail') == 1 then redis.call('HSET', KEYS[1], 'context', ARGV[1]) end
