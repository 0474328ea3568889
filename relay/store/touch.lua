-- Note in the index that sessions were updated, count their endings, and forget sessions that have expired.
--
-- KEYS: sessions by time, sessions by name, totals.
-- ARGV: retention in ms, the endings as a msgpack map, then a time and a session for each.

local by_time, by_name, totals = KEYS[1], KEYS[2], KEYS[3]

for i = 3, #ARGV, 2 do
  redis.call('ZADD', by_time, 'GT', ARGV[i], ARGV[i + 1])
  redis.call('ZADD', by_name, 0, ARGV[i + 1]) -- each time, since this key alone may have been evicted
end
for reason, count in pairs(cmsgpack.unpack(ARGV[2])) do
  redis.call('HINCRBY', totals, 'turns:' .. reason, count)
end

-- Writers may differ in retention, and only the longest is safe to go by.
local retention = math.max(tonumber(ARGV[1]), tonumber(redis.call('HGET', totals, 'retention')) or 0)
redis.call('HSET', totals, 'retention', retention)
local oldest = redis.call('TIME')[1] * 1000 - retention
local expired = redis.call('ZRANGE', by_time, '-inf', oldest, 'BYSCORE', 'LIMIT', 0, 1000)
if #expired > 0 then
  redis.call('ZREM', by_time, unpack(expired))
  redis.call('ZREM', by_name, unpack(expired))
end
for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, retention) end
