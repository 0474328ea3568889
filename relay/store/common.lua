-- Shared by the scripts that work on one session.

local log, state_key = KEYS[1], KEYS[2]

-- tostring and .. round to 14 digits, and an offset has 16.
local function digits(number)
  return string.format('%d', number)
end

local function entry_id(offset)
  local seq = offset % 1000
  return string.format('%d-%d', (offset - seq) / 1000, seq)
end

-- The offset of an entry ID, and whether it is exact. A bare XADD can pass sequence 999.
local function offset_of(id)
  local ms, seq = string.match(id, '(%d+)-(%d+)')
  seq = tonumber(seq)
  return tonumber(ms) * 1000 + math.min(seq, 999), seq <= 999
end

local function fields_of(entry)
  local fields, list = {}, entry[2]
  for i = 1, #list, 2 do fields[list[i]] = list[i + 1] end
  return fields
end

local function frame_at(offset)
  local id = entry_id(tonumber(offset))
  local entry = redis.call('XRANGE', log, id, id)[1]
  return entry and fields_of(entry).frame
end

local function first_entry()
  return redis.call('XRANGE', log, '-', '+', 'COUNT', 1)[1]
end

local function last_entry(before)
  return redis.call('XREVRANGE', log, before or '+', '-', 'COUNT', 1)[1]
end

local function is_scripted(entry)
  return entry ~= nil and entry[2][3] == 'prev' and entry[2][7] == 'mark'
end

local function read_state(names)
  local state, values = {}, redis.call('HMGET', state_key, unpack(names))
  for i = 1, #names do state[names[i]] = values[i] or nil end
  return state
end

local clock = redis.call('TIME')
local now_us = clock[1] * 1000000 + clock[2]
local now = math.floor(now_us / 1000)

-- When the running turn may be ended for its writer.
local function due_at(state)
  return math.min(tonumber(state.deadline) or now, tonumber(state.cancel) or math.huge)
end
