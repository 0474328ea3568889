-- A session's state, and the facts for the cursor check. It runs in one transaction with a page's XRANGE.
--
-- KEYS: log, state. ARGV: the cursor as an entry ID, or ''; and '1' to include the frames that the state
-- points to. Where a transaction cannot be had, the page's last ID and count follow, and it is returned too.

local cursor, with_frames = ARGV[1], ARGV[2] == '1'
local state = read_state({
  'format', 'deleted', 'closed', 'first', 'tail', 'length', 'turn', 'prompt', 'deadline', 'cancel', 'waiting',
  'pending', 'ending', 'updated', 'agent', 'unsized',
})
if tonumber(state.format or FORMAT) > FORMAT then return cmsgpack.pack({kind = 'newer', format = state.format}) end
if state.deleted then return cmsgpack.pack({kind = 'deleted'}) end

local length = redis.call('XLEN', log)
local look = {kind = 'scripted', now = now}

if state.format then
  look.tail = entry_id(tonumber(state.tail) or 0)
  if length > 0 and length ~= tonumber(state.length) then -- somebody else has written to the stream
    local id = last_entry()[1]
    if offset_of(id) >= (tonumber(state.tail) or 0) then look.tail = id end
  end
  look.first, look.turn, look.updated = tonumber(state.first), tonumber(state.turn), tonumber(state.updated)
  look.closed, look.waiting = state.closed ~= nil, state.waiting ~= nil
  look.agent, look.prompt, look.unsized = state.agent, state.prompt, tonumber(state.unsized)
  look.ttl = redis.call('PTTL', state_key)
  if (look.turn or 0) > 0 then look.due = due_at(state) end
  if cursor ~= '' and cursor ~= look.tail then look.large = redis.call('HGET', state_key, 'large') or nil end
  if with_frames then
    look.ending, look.pending = state.ending and frame_at(state.ending), {}
    for offset in string.gmatch(state.pending or '', '(%d+) [^\n]*\n') do
      table.insert(look.pending, frame_at(offset) or nil)
    end
  end
elseif redis.call('EXISTS', log) == 0 then
  return cmsgpack.pack({kind = 'missing'})
else
  local info = fields_of({0, redis.call('XINFO', 'STREAM', log)})
  local head, last = info['first-entry'] or nil, info['last-entry'] or nil
  if is_scripted(head) or is_scripted(last) then return cmsgpack.pack({kind = 'evicted'}) end
  look.kind, look.tail, look.ttl = 'bare', last and last[1] or info['last-generated-id'], redis.call('PTTL', log)
  look.trimmed = info['entries-added'] > length
end

if cursor == '' then return cmsgpack.pack(look) end
look.has_cursor = length > 0 and (cursor == look.tail or #redis.call('XRANGE', log, cursor, cursor) == 1)
if not look.has_cursor then
  local head = first_entry()
  if head then look.head, look.head_prev = head[1], is_scripted(head) and head[2][4] or nil end
end
if ARGV[3] then return {cmsgpack.pack(look), redis.call('XRANGE', log, '(' .. cursor, ARGV[3], 'COUNT', ARGV[4])} end
return cmsgpack.pack(look)
