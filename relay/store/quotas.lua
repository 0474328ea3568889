-- Count one use within a window. A script, so that a full Redis still lets a signed cancel or reply in.
--
-- KEYS: the counter. ARGV: the window in seconds. Returns the uses, and the seconds until the window closes.

local counter = KEYS[1]
local denial = require('redis.rights').denial({{'INCR', counter}, {'EXPIRE', counter, '1'}, {'TTL', counter}})
if denial then return denial end

local uses = redis.call('INCR', counter)
redis.call('EXPIRE', counter, ARGV[1], 'NX')
return {uses, redis.call('TTL', counter)}
