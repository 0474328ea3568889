-- What the index's scripts share. KEYS: sessions by time, sessions by name, and for some the totals.
--
-- A session is filed by name under all time, and under three ever shorter periods around its last update.
-- So a list can ask which names a period holds, and pass over it if none match.

local by_time, by_name = KEYS[1], KEYS[2]
local ALWAYS = 2 ^ 53
local PERIODS = {ALWAYS, 40000000, 400000, 4000} -- in ms

-- What stands before a name that is filed under the period of this length. No id has the byte 255.
local function label(time, length)
  return length == ALWAYS and '' or string.format('\255%d %d ', length, math.floor(time / length))
end

local function forget(name)
  local time = tonumber(redis.call('ZSCORE', by_time, name)) or 0
  for _, length in ipairs(PERIODS) do redis.call('ZREM', by_name, label(time, length) .. name) end
  redis.call('ZREM', by_time, name)
end
