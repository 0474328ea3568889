-- Every change to a session, as one atomic step.
--
-- KEYS: log, state and, with an Idempotency-Key, its record.
-- ARGV: the request (see writes.py), one mark for each frame, then the frames.
-- A batch is stored whole or not at all: every refusal comes before its first XADD.

local INLINE_BYTES = 32768 -- a larger batch only rings, and readers fetch it
local ONCE_MS = 3600000

local answer = {}

local function refuse(code, detail)
  return cmsgpack.pack({refused = code, detail = detail})
end

if tonumber(state.format or FORMAT) > FORMAT then return refuse('newer_format', state.format) end
if state.deleted then return refuse('deleted') end

if request.op == 'delete' then
  if redis.call('EXISTS', log, state_key) == 0 then return refuse('not_found') end
  -- The state is emptied and not deleted: while a Cluster slot moves, a script cannot make a key again.
  local names = redis.call('HKEYS', state_key)
  redis.call('HSET', state_key, 'format', FORMAT, 'deleted', 1)
  for _, name in ipairs(names) do
    if name ~= 'format' then redis.call('HDEL', state_key, name) end
  end
  redis.call('DEL', log)
  redis.call('PEXPIRE', state_key, request.retention_ms)
  redis.call('SPUBLISH', request.channel, '')
  redis.call('SPUBLISH', request.channel .. ':writer', '')
  return cmsgpack.pack({offset = 0})
end

if KEYS[3] then
  local record = redis.call('GET', KEYS[3])
  if record then
    if string.sub(record, 1, #request.digest) ~= request.digest then return refuse('key_reused') end
    -- A write, so that a WAIT after this covers the first attempt too.
    redis.call('SET', KEYS[3], record, 'KEEPTTL')
    local first = cmsgpack.unpack(string.sub(record, #request.digest + 1))
    first.replayed = true
    return cmsgpack.pack(first)
  end
end

if not state.format then
  if redis.call('EXISTS', log) == 1 then
    if not rebuild() then return refuse('bare_session') end
  elseif request.create == 'never' then
    return refuse('not_found')
  else
    answer.created = true
    set('updated', now)
    set('agent', request.agent)
  end
  set('format', FORMAT)
end
if request.create == 'only' and not answer.created then return refuse('exists') end

local tail, due_before = tonumber(state.tail) or 0, turn > 0 and due_at(state) or math.huge
local prev, live, live_bytes = nil, {}, 0

local function add(frame, mark, key, by, announced)
  if not prev then
    -- The stream's real last entry, so that a stray bare one keeps its place in the order.
    prev = digits(tail)
    local last = last_entry()
    if last then
      local offset, exact = offset_of(last[1])
      if offset >= tail then tail, prev = offset, exact and digits(offset) or last[1] end
    end
    live[1] = prev
  end
  -- By the clock, so that a failover or a delete does not hand out an old offset again.
  tail = math.max(now_us, tail + 1)
  mark = fold(tail, mark, key, announced)
  local offset, turn_text = digits(tail), digits(turn)
  local entry = {'frame', frame, 'prev', prev, 'turn', turn_text, 'mark', mark}
  if key ~= '' then entry[9], entry[10] = 'key', key end
  if by then entry[#entry + 1], entry[#entry + 2] = 'by', by end
  redis.call('XADD', log, entry_id(tail), unpack(entry))
  note_size(tail, #frame)
  if prev == '0' then set('first', offset) end
  prev, live_bytes = offset, live_bytes + #frame + 40
  if live_bytes <= INLINE_BYTES then live[#live + 1] = offset .. ' ' .. turn_text .. ' ' .. mark .. ' ' .. frame end
  if mark == 'e' then
    answer.endings = answer.endings or {}
    table.insert(answer.endings, key)
  end
end

local function end_turn(outcome, reason)
  local holder = state.holder
  if holder then set('w:' .. holder, reason) end -- a reason in place of its number fences a writer
  local frame = '{"jsonrpc":"2.0","id":' .. (state.prompt or digits(turn)) .. ',' .. outcome .. '}'
  add(frame, 'e', reason, holder and holder .. ' ' .. reason)
  if holder then redis.call('SPUBLISH', request.channel .. ':writer', '') end
end

local function end_cancelled()
  end_turn('"result":{"stopReason":"cancelled"}', 'cancelled')
end

local function end_failed(reason, message)
  end_turn('"error":{"code":-32603,"message":"' .. message .. '","data":{"reason":"' .. reason .. '"}}', reason)
end

-- End a turn that is past its time. `contending` is false for a writer that is only going on with it.
local function judge(contending)
  if turn <= 0 then return end
  if now >= (tonumber(state.cancel) or math.huge) then return end_cancelled() end
  if not contending or now < due_at(state) then return end
  -- Whoever has not had Redis for a whole lease cannot tell a dead worker from an outage.
  if request.steady_ms < tonumber(state.holder and get('lease') or request.lease_ms) then return end
  if state.waiting then return end_failed('no_worker', 'No worker took the prompt.') end
  end_failed('worker_lost', 'The worker was lost before the turn ended.')
end

local function commit(retention_ms)
  if prev then
    local length = redis.call('XLEN', log)
    if request.op == 'append' and length > request.max_frames then
      length = length - redis.call('XTRIM', log, 'MAXLEN', request.max_frames)
    end
    set('length', length)
    set('tail', prev)
    set('updated', now)
  end
  if turn ~= (tonumber(state.turn) or 0) then set('turn', turn) end
  if not next(changed) then return end
  if retention_ms then set('retention', retention_ms) end
  retention_ms = get('retention') or request.retention_ms
  save()
  redis.call('PEXPIRE', state_key, retention_ms)
  redis.call('PEXPIRE', log, retention_ms)
  local due = turn > 0 and due_at(state)
  if prev and live_bytes <= INLINE_BYTES and not changed.closed then
    live[1] = live[1] .. ' ' .. (due and digits(due - now) or '-')
    redis.call('SPUBLISH', request.channel, table.concat(live, '\n'))
  elseif prev or changed.closed or changed.format or (due and due < due_before) then
    redis.call('SPUBLISH', request.channel, '')
  end
  if prev or answer.created then answer.updated = now end
end

local function finish(code, detail)
  -- A refusal does not make a session, but keeps what `judge` or `rebuild` did.
  if code and answer.created then return refuse(code, detail) end
  commit((not code and request.op == 'append') and request.retention_ms)
  answer.refused, answer.detail, answer.offset = code, detail, tail
  if turn > 0 then
    answer.turn, answer.prompt, answer.cancelled = turn, state.prompt, state.cancel ~= nil
  end
  return cmsgpack.pack(answer)
end

if request.op == 'settle' then
  judge(true)
  return finish()
end

if request.op == 'close' then
  if turn > 0 then end_cancelled() end
  set('closed', 1)
  return finish()
end

local holds = writer ~= nil and state.holder == writer
local contends = state.holder or request.hold or request.exclusive or string.find(marks, 'p', 1, true)
judge(contends and not holds)

-- A numbered writer: skip what is stored already, and say so if something is missing.
local from, hole = 1, false
if writer then
  local stored = state['w:' .. writer] or '0'
  if not tonumber(stored) then return finish('fenced', stored) end
  local expected = stored + 1
  if request.number > expected then
    if not request.hole then return finish('behind', digits(expected)) end
    hole = true
  else
    from = expected - request.number + 1
  end
end

local fresh = string.sub(marks, from)
local from_agent = hole or string.find(fresh, '[^prck]') ~= nil
local repeated = #marks > 0 and fresh == ''

if not repeated then
  if state.closed then return finish('closed') end
  if request.turn and (turn <= 0 or (request.turn ~= 0 and request.turn ~= turn)) then
    return finish('turn_ended')
  end
  if request.exclusive and (turn > 0 or request.exclusive == 'replay') then return finish('turn_running') end
  if request.answers and not find_pending(request.keys[1]) then return finish('not_pending') end
  if state.holder and state.holder ~= writer and (from_agent or request.hold) then
    return finish('lease_held', get('name') or state.holder)
  end
  -- A full Redis lets a running turn go on to its end, and nothing else grow.
  if request.full and (answer.created or (turn <= 0 and (hole or fresh ~= ''))) then
    return finish('redis_full')
  end
end

local turn_before = turn
if hole then add('', 'h', '', writer .. ' ' .. digits(request.number - 1)) end
for i = from, #marks do
  local by = writer and i == #marks and writer .. ' ' .. digits(request.number + i - 1)
  -- A hole may have swallowed the start of the turn.
  add(ARGV[i + 2], string.sub(marks, i, i), request.keys and request.keys[i] or '', by, writer and not hole)
end

if writer and (hole or #marks > 0) then
  -- Written for a repeat too, so that a WAIT after this covers the first attempt.
  set('w:' .. writer, math.max(request.number + #marks, hole and 0 or from + request.number - 1) - 1)
end

if turn > 0 then
  local started = turn ~= turn_before
  if request.hold and (state.holder or writer) == writer then
    if state.holder ~= writer then
      set('holder', writer)
      set('name', request.name)
      set('lease', request.lease_ms)
    end
    set('waiting', nil)
    set('deadline', now + request.lease_ms)
  elseif started and request.queue_ms then
    set('waiting', 1)
    set('deadline', now + request.queue_ms)
  elseif writer and state.waiting then
    -- A late update from the turn before must not pass for a worker taking this one.
  elseif not state.holder and (started or from_agent or (#marks == 0 and not writer)) then
    set('waiting', nil)
    set('deadline', now + request.timeout_ms)
  end
  judge(false)
end

if state.holder and state.holder ~= writer then
  if string.find(fresh, '[cr]') then redis.call('SPUBLISH', request.channel .. ':writer', '') end
elseif state.replies and state.holder then
  -- Answers to the holder's requests, until it says that it has heard them.
  local unheard = ''
  for offset in string.gmatch(state.replies, '%d+') do
    if tonumber(offset) > (request.heard or 0) then
      answer.replies, answer.heard, unheard = answer.replies or {}, tonumber(offset), unheard .. offset .. '\n'
      table.insert(answer.replies, frame_at(offset) or nil)
    end
  end
  set('replies', unheard ~= '' and unheard or nil)
end

answer.after = live[1] and request.exclusive and (tonumber(fields_of(last_entry()).prev) or tail - 1)
local packed = finish()
if KEYS[3] then redis.call('SET', KEYS[3], request.digest .. packed, 'PX', ONCE_MS) end
return packed
