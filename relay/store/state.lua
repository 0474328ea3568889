-- A session's state hash, and how entries move it. docs/storage.md describes the fields.

local state = read_state({
  'format', 'deleted', 'closed', 'tail', 'turn', 'prompt', 'deadline', 'waiting', 'holder', 'cancel',
  'replies', writer and 'w:' .. writer or 'retention',
})
local changed = {}

local function get(name)
  if state[name] == nil and not changed[name] then
    state[name] = redis.call('HGET', state_key, name) or nil
  end
  return state[name]
end

local function set(name, value)
  if value == nil and state[name] == nil then return end
  state[name], changed[name] = type(value) == 'number' and digits(value) or value, true
end

local function save()
  local fields = {}
  for name in pairs(changed) do
    if state[name] then
      fields[#fields + 1], fields[#fields + 2] = name, state[name]
    else
      redis.call('HDEL', state_key, name)
    end
  end
  if #fields > 0 then redis.call('HSET', state_key, unpack(fields)) end
end

local turn = tonumber(state.turn) or 0

-- Lists in the state are lines. Past `most` bytes the oldest go, and the last of those is returned.
local function add_line(name, line, most)
  local lines, dropped = (get(name) or '') .. line .. '\n', nil
  while #lines > most do dropped, lines = string.match(lines, '^([^\n]*)\n(.*)') end
  set(name, lines)
  return dropped
end

-- Where the line of the pending request with this id starts and stops.
local function find_pending(id)
  local lines, from = get('pending') or '', 1
  for offset, other in string.gmatch(lines, '(%d+) ([^\n]*)\n') do
    local to = from + #offset + #other + 1
    if other == id then return from, to end
    from = to + 1
  end
end

local function drop_pending(id)
  local from, to = find_pending(id)
  if from then set('pending', string.sub(state.pending, 1, from - 1) .. string.sub(state.pending, to + 1)) end
  return from ~= nil
end

-- Readers size their pages by this list, since XRANGE counts entries and not bytes.
local function note_size(offset, bytes)
  if bytes > LARGE_BYTES then
    local dropped = add_line('large', digits(offset) .. ' ' .. bytes, 65536)
    if dropped then set('unsized', string.match(dropped, '%d+')) end
  end
end

-- Move the state past one frame, and return its entry's mark. protocol/turns.py names the marks.
local function fold(offset, mark, key, announced)
  if turn <= 0 and (mark == 'p' or mark == 's' or (mark == 'u' and not announced)) then
    turn = offset
    if mark == 'p' and key ~= '' then set('prompt', key) end
  elseif mark == 'e' then
    if get('pending') then set('pending', nil) end
    if turn <= 0 then return 'o' end
    turn = -turn
    set('ending', offset)
    for _, name in ipairs({'prompt', 'deadline', 'waiting', 'holder', 'cancel', 'replies'}) do
      set(name, nil)
    end
  elseif mark == 'a' then
    drop_pending(key)
    add_line('pending', digits(offset) .. ' ' .. key, 65536)
  elseif mark == 'r' then
    if drop_pending(key) and state.holder and state.holder ~= writer then
      add_line('replies', digits(offset), 65536)
    end
  elseif mark == 'c' and turn > 0 and not state.cancel then
    -- Nobody is there to wind down a turn that no worker has taken.
    set('cancel', state.waiting and now or now + request.cancel_ms)
  end
  return mark
end

local REBUILD_ENTRIES = 1000

-- The state was evicted and the log was not: fold its last entries again. False if it is a bare log.
local function rebuild()
  local head, entry = first_entry(), last_entry()
  if not is_scripted(head) and not is_scripted(entry) then return false end
  local recent = {}
  for _ = 1, REBUILD_ENTRIES do
    if not entry then break end
    if is_scripted(entry) then
      local fields = fields_of(entry)
      fields.offset, fields.bytes, fields.frame = offset_of(entry[1]), #fields.frame, nil
      recent[#recent + 1] = fields
    end
    entry = last_entry('(' .. entry[1])
  end
  if entry then set('unsized', (offset_of(entry[1]))) end
  for i = #recent, 1, -1 do
    local fields = recent[i]
    if fields.mark == 'e' then turn = -tonumber(fields.turn) end
    fold(fields.offset, fields.mark, fields.key or '', true)
    note_size(fields.offset, fields.bytes)
    turn = tonumber(fields.turn)
    local by, number = string.match(fields.by or '', '(%S+) (%S+)')
    if by then
      set('w:' .. by, number)
      if turn > 0 then set('holder', by) end
    end
  end
  set('first', fields_of(head).prev == '0' and offset_of(head[1]) or 1)
  set('tail', (offset_of(last_entry()[1])))
  set('updated', math.floor(state.tail / 1000))
  set('retention', math.max(redis.call('PTTL', log), 1000))
  if turn > 0 then set('deadline', now + (state.holder and request.lease_ms or request.timeout_ms)) end
  return true
end
