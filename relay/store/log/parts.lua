-- Planning a write of many frames in several calls of write.lua, so that none holds Redis for long.
--
-- Each call gets the whole request and the first call's time. It makes the same checks as that call, on the same stored
-- state, and so comes to its loop over the frames in the same way. There it takes over what the earlier calls have
-- changed, and adds the next part of the frames. Only the last call goes on beyond the loop. If the session changes
-- between two calls, the plan may be wrong, but staging.py then does not use it.
--
-- A part is {first, last, now_us}, and from the second on also has what `parts.suspend` carries over.

local common = require('redis.common')

local parts = {}

-- The part for this call. `carried` is from the call before. This must run before any module notes the time.
function parts.open(carried)
  local part = carried and cmsgpack.unpack(carried) or {first = 1, now_us = common.now_us, events = '', event_count = 0}
  part.last = part.first + LIMIT.STAGED_FRAMES - 1
  common.now_us, common.now_ms = part.now_us, math.floor(part.now_us / 1000)
  return part
end

-- What this call has done before its loop is dropped, since the first call has planned it.
function parts.resume(change)
  local part = change.part
  if part.first == 1 then return end
  change.state:apply(part.changes)
  change.added, change.events, change.forks, change.follows = {}, {}, {}, nil
  change.tail, change.count, change.notifies_holder = part.tail, part.count, part.notifies_holder
end

-- Events stay packed between calls, since unpacking thousands would cost as much as making them.
local function with_events(packed, events)
  local pieces = {packed}
  for i = 1, #events, 1000 do pieces[#pieces + 1] = cmsgpack.pack(unpack(events, i, math.min(i + 999, #events))) end
  return table.concat(pieces)
end

-- Returns the commands for this part's entries, and what the next call needs.
function parts.suspend(change)
  local part, commands = change.part, {}
  change:add_entries(commands)
  return commands, cmsgpack.pack({
    first = part.last + 1, now_us = part.now_us, changes = change.state:changes(),
    tail = change.tail, count = change.count, notifies_holder = change.notifies_holder,
    events = with_events(part.events, change.events), event_count = part.event_count + #change.events,
  })
end

-- A lifecycle record in msgpack, with the earlier parts' events before its own.
function parts.pack_record(part, record)
  local events = record.events
  record.events = nil
  local others = cmsgpack.pack(record) -- The first byte of a small map counts its members.
  return string.char(string.byte(others) + 1) .. string.sub(others, 2) .. cmsgpack.pack('events')
    .. struct.pack('>BI4', 0xdd, part.event_count + #events) .. with_events(part.events, events)
end

return parts
