-- What a session remembers of its numbered writers: `w:ID` has the last frame's number, or why it was fenced.
--
-- A writer that finishes in good order leaves. Another is forgotten once it has long been silent and many have
-- come after it, since a forgotten writer's retry would be stored twice.

local clock, digits = require('redis.clock'), require('log.entries').digits

local KEPT, SILENT_MS, EXACT_MS, DROPS_AT_ONCE = 32, 600000, 60000, 100

local writers = {}

function writers.get(state, id)
  return state:get('w:' .. id)
end

function writers.forget(state, id)
  if id == state:get('holder') then return false end
  state:set('w:' .. id, nil)
  return state:list('writers'):remove(id)
end

function writers.set(state, id, value)
  state:set('w:' .. id, value)
  local seen = state:list('writers')
  if (tonumber(seen:get(id)) or 0) > clock.ms - EXACT_MS then return end
  seen:put(id, digits(clock.ms))
  local least = math.max(KEPT, seen.count - DROPS_AT_ONCE)
  for other, at in seen:each() do
    if seen.count <= least or tonumber(at) > clock.ms - SILENT_MS then break end
    writers.forget(state, other)
  end
end

return writers
