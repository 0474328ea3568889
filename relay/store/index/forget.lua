-- Take sessions out of the index.
--
-- KEYS: sessions by time, sessions by name. ARGV: the sessions.

for _, name in ipairs(ARGV) do require('index.periods').forget(KEYS[1], KEYS[2], name) end
