-- The folded turns that a session's state keeps, each in a field `f:TURN` as its parent, a space and its bytes.
--
-- KEYS: log, state. ARGV: the request (see stored_turns.py), and for a save each turn's bytes.

local common, entries = require('redis.common'), require('log.entries')

local folded = {}

local function field_of(turn)
  return 'f:' .. common.digits(turn)
end

-- How many entries the log has lost without a copy in the archive. Another program may have trimmed it too.
function folded.trims(state, length)
  return (state:number('trims') or 0) + math.max(0, (state:number('length') or 0) - length)
end

-- The offset before which no turn is whole in the log. Reading the first entry copies it, so that is avoided.
local function start_of(log, state)
  if folded.trims(state, redis.call('XLEN', log)) == 0 then return (state:number('archived') or 0) + 1 end
  local head = entries.first(log)
  return head and entries.offset_of(head[1]) or math.huge
end

-- Add the commands that remove the turns which start before an offset.
function folded.drop_before(state, offset, commands)
  local command
  for _, name in ipairs(redis.call('HKEYS', state.key)) do
    if (tonumber(string.match(name, '^f:(%d+)')) or math.huge) < offset then
      if not command or #command > 1000 then
        command = {'HDEL', state.key}
        commands[#commands + 1] = command
      end
      command[#command + 1] = name
    end
  end
end

local function open()
  local state = require('log.state').open(KEYS[2], {'format', 'deleted', 'tail', 'archived', 'length', 'trims'})
  return state:number('format') == FORMAT and not state:get('deleted') and state, cmsgpack.unpack(ARGV[1])
end

-- A turn and its ancestors, newest first, until one is missing, or is `known`, or a page is full.
function folded.load()
  local state, request = open()
  local found, turn, room = {}, request.turn, LIMIT.PAGE_BYTES
  local start = state and math.max(start_of(KEYS[1], state), request.known + 1) or math.huge
  while turn >= start and #found < request.count and room > 0 do
    local stored = redis.call('HGET', state.key, field_of(turn))
    if not stored then break end
    found[#found + 1], turn, room = stored, tonumber(string.match(stored, '^%d+')), room - #stored
  end
  return found
end

-- A turn is stored only if the log still has the entry `through` which it was read. Then all entries before that
-- one are unchanged too, whatever failover has happened since.
function folded.save()
  local state, request = open()
  if not state then return 0 end
  local log, commands = KEYS[1], {}
  local start = start_of(log, state)
  for number, turn in ipairs(request.turns) do
    local id = entries.id_of(turn.through)
    -- The state lists each large entry, so none has to be copied to see that it is there.
    if turn.id >= start and (turn.through == state:number('tail')
      or (require('log.sizes').of(state, turn.through) or 0) > LIMIT.LARGE_BYTES or entries.first(log, id, id))
    then
      commands[#commands + 1] = {'HSET', state.key, field_of(turn.id), ARGV[number + 1]}
    end
  end
  if state:get('trims') then folded.drop_before(state, start, commands) end
  return common.run_all(commands) or #commands
end

return folded
