-- The two sorted sets of the list of sessions: {by_time, by_name}.
--
-- A session is filed by name under all time, and under three ever shorter periods around its last update.
-- So a list can ask which names a period holds, and pass over it if none match.

local ALWAYS = 2 ^ 53

local index = {PERIODS = {ALWAYS, 40000000, 400000, 4000}} -- in ms

-- What stands before a name that is filed under the period of this length. No id has the byte 255.
function index.label(time, length)
  return length == ALWAYS and '' or string.format('\255%d %d ', length, math.floor(time / length))
end

function index.forget(by_time, by_name, name)
  local time = tonumber(redis.call('ZSCORE', by_time, name)) or 0
  for _, length in ipairs(index.PERIODS) do redis.call('ZREM', by_name, index.label(time, length) .. name) end
  redis.call('ZREM', by_time, name)
end

return index
