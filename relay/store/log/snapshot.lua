-- A session's state, the facts for the cursor check, and a page or the bound of one. Nothing large is returned.
--
-- KEYS: log, state. ARGV: the request (see snapshots.py). Returns a `Snapshot`, and the entries that it walked.
-- With `through` it runs in one transaction with the XRANGE of a page that ends there.

local common, entries, sizes = require('redis.common'), require('log.entries'), require('log.sizes')

local log, request = KEYS[1], cmsgpack.unpack(ARGV[1])
local state = require('log.state').open(KEYS[2], {
  'format', 'deleted', 'closed', 'first', 'tail', 'length', 'phase', 'turn', 'prompt', 'deadline', 'cancel',
  'pending', 'ending', 'updated', 'agent', 'unsized', 'measured', 'archived', 'loader',
})

local function describe_scripted(length)
  local tail = state:number('tail') or 0
  local snapshot = {kind = 'scripted', tail = entries.id_of(tail), ttl = redis.call('PTTL', state.key)}
  if length > 0 and length ~= state:number('length') then -- Another program has written to the stream.
    local stray = entries.last(log, '+', '(' .. snapshot.tail)
    snapshot.tail = stray and stray[1] or snapshot.tail
  end
  snapshot.first, snapshot.turn, snapshot.updated = state:number('first'), state:number('turn'), state:number('updated')
  snapshot.closed, snapshot.phase = state:get('closed') ~= nil, state:get('phase')
  snapshot.agent, snapshot.prompt = state:get('agent'), state:get('prompt')
  snapshot.archived = state:number('archived')
  snapshot.due = snapshot.phase and math.min(state:number('deadline') or common.now_ms, state:number('cancel') or math.huge)
  return snapshot
end

local function describe_bare(length)
  local info = entries.fields_of(redis.call('XINFO', 'STREAM', log))
  local head, last = info['first-entry'] or nil, info['last-entry'] or nil
  if entries.prev_of(head) or entries.prev_of(last) then return {kind = 'evicted'} end
  local tail, trimmed = last and last[1] or info['last-generated-id'], info['entries-added'] > length
  return {kind = 'bare', tail = tail, trimmed = trimmed, ttl = redis.call('PTTL', log)}
end

local DETAILS = {
  'created', 'origin', 'title', 'agent_title', 'prompt_title', 'metadata', 'config', 'usage', 'name', 'queue',
}

local function details()
  local found, values = {}, redis.call('HMGET', state.key, unpack(DETAILS))
  for i, name in ipairs(DETAILS) do found[name] = values[i] or nil end
  found.created, found.last_holder, found.name = tonumber(found.created), found.name, nil
  found.origin = tonumber(found.origin)
  found.resume_token = state:get('suspension') and state:number('waiting_since')
  found.queue = found.queue and cmsgpack.unpack(found.queue) or {}
  for i, prompt in ipairs(found.queue) do found.queue[i] = {id = prompt.id, text = prompt.text, queue_ms = prompt.queue_ms} end
  return found
end

-- The pending requests and the last ending: a few small frames, or else where they are.
local function point_to_frames(snapshot)
  local room = LIMIT.SMALL_PAGE_BYTES
  local function point(offset)
    if offset <= (snapshot.archived or 0) then
      return {offset = offset, frame = string.match(state:get('ended') or '', '^' .. common.digits(offset) .. ' (.*)')}
    end
    local pointer = {offset = offset, bytes = sizes.of(state, offset)}
    if pointer.bytes and pointer.bytes <= room then
      pointer.frame = entries.frame_at(log, offset) or ''
      room = room - #pointer.frame
    end
    return pointer
  end
  snapshot.ending, snapshot.pending = state:get('ending') and point(state:number('ending')), {}
  for key, offset in state:list('pending'):each() do
    if key == (request.request_key or key) then snapshot.pending[#snapshot.pending + 1] = point(tonumber(offset)) end
  end
end

-- `following` is the entry after the cursor, if it has been read.
local function check_cursor(snapshot, cursor, length, following)
  local offset, exact = entries.offset_of(cursor)
  snapshot.has_cursor = length > 0 and (cursor == snapshot.tail
    or (exact and entries.prev_of(following) == common.digits(offset))
    or entries.first(log, cursor, cursor) ~= nil)
  if not snapshot.has_cursor then
    local head = entries.first(log, '-', cursor) or following or entries.first(log) -- None is copied twice.
    snapshot.head, snapshot.head_prev = head and head[1], entries.prev_of(head)
    -- A stray bare entry does not say what it follows.
    if head and not snapshot.head_prev and not state:get('trimmed') then snapshot.head_prev = state:get('archived') end
  end
end

local function bytes_of(entry)
  local bytes = LIMIT.ENTRY_BYTES
  for i = 2, #entry[2], 2 do bytes = bytes + (entry[2][i - 1] == 'frame' and #entry[2][i] or 0) end
  return bytes
end

-- The entries after the ID `cursor`, up to `room` bytes. If the first alone is too large, there are none, and a
-- second result {id, bytes, entry} names it for the reader to fetch. `entry` is nil if the frame is known only from
-- the state's noted sizes, which `distrusts_sizes` ignores. A frame known to be large is never copied into Lua.
local function walk(cursor, tail, room, distrusts_sizes)
  local found, most = {}, math.min(room, LIMIT.SHARED_BYTES)
  local large = not distrusts_sizes and sizes.large_after(state, (entries.offset_of(cursor)))
  local next_at, next_bytes
  if large then next_at, next_bytes = large() end
  while cursor ~= tail do
    local before = next_at and '(' .. entries.id_of(next_at) or '+'
    local count = large and math.max(1, math.floor(room / LIMIT.LARGE_BYTES)) or 1
    local step = redis.call('XRANGE', log, '(' .. cursor, before, 'COUNT', count)
    if #step == 0 then
      if not next_at then return found end
      if next_bytes > math.min(room, most) then
        return found, #found == 0 and {id = entries.id_of(next_at), bytes = next_bytes} or nil
      end
      next_at, next_bytes = large()
    end
    for _, entry in ipairs(step) do
      local bytes = bytes_of(entry)
      if bytes > math.min(room, most) then
        return found, #found == 0 and {id = entry[1], bytes = bytes, entry = entry} or nil
      end
      found[#found + 1], cursor, room = entry, entry[1], room - bytes
    end
  end
  return found
end

local function read(snapshot, cursor, length)
  local page, large, following = {}, nil, nil
  if request.through then
    following = entries.first(log, '(' .. cursor, entries.id_of(request.through))
  elseif cursor ~= snapshot.tail then
    page, large = walk(cursor, snapshot.tail, request.room, request.distrusts_sizes or length ~= state:number('length'))
    following = page[1] or (large and large.entry)
  end
  snapshot.large = large and {id = large.id, bytes = large.bytes}
  -- Otherwise the large frame's own `prev` settles the cursor check, and no large frame is copied for the check.
  snapshot.checked = not large or following ~= nil
  if snapshot.checked then check_cursor(snapshot, cursor, length, following) end
  local reached = request.through or (page[1] and entries.offset_of(page[#page][1]))
  if reached and reached < (state:number('measured') or 0) then snapshot.next_through = sizes.page_end(state, reached) end
  return page
end

-- What a process needs to go on using the turns that it has cached, which were true of the log through `known`.
local function describe_turns(snapshot, length)
  local known, id = request.turns.known, entries.id_of(request.turns.known)
  snapshot.trims, snapshot.began = require('log.folded').trims(state, length), state:get('began')
  snapshot.has_known = id == snapshot.tail or known == snapshot.archived or entries.first(log, id, id) ~= nil
  if snapshot.has_known and (snapshot.turn or 0) <= known then return end -- Only a new turn can be a new fork.
  snapshot.forks = string.sub(state:get('forks') or '', snapshot.has_known and request.turns.forks_bytes + 1 or 1)
end

local snapshot, page, length = nil, {}, redis.call('XLEN', log)
local format = state:number('format') or FORMAT
if format ~= FORMAT then
  snapshot = {kind = format > FORMAT and 'newer' or 'older'}
elseif state:get('deleted') then
  snapshot = {kind = 'deleted'}
elseif state:get('loader') then -- It is not whole yet.
  snapshot = {kind = 'missing'}
elseif state:get('format') then
  snapshot = describe_scripted(length)
  if request.whole then point_to_frames(snapshot) end
  snapshot.details = request.details and details() or nil
  if request.turns then describe_turns(snapshot, length) end
else
  snapshot = redis.call('EXISTS', log) == 1 and describe_bare(length) or {kind = 'missing'}
end
snapshot.now, snapshot.format = common.now_ms, format
if snapshot.archived and request.cursor and entries.offset_of(request.cursor) < snapshot.archived then
  snapshot.segments = state:get('segments')
elseif snapshot.tail and request.cursor then
  page = read(snapshot, request.cursor, length)
end
return {cmsgpack.pack(snapshot), page}
