-- Every change to a session, as one atomic step: find the session, run the operation, and commit.
--
-- KEYS: the log, the state and, with an Idempotency-Key, its record.
-- ARGV: the operation and its context (see operations.py), one mark for each frame, the frames' details, and then
-- the frames. If those are many, they come as the lines of one argument.
-- Returns the result and, if the change goes to the lifecycle stream, its outbox field and its record.
--
-- For a large write, the script only makes a plan: it gets the frames' sizes, writes nothing, and returns its
-- commands before the rest. staging.py explains that. A long plan takes several calls (see parts.lua). Each but the last
-- returns an empty result, and then the last argument of the next call.

local log, state_key, idempotency_key = KEYS[1], KEYS[2], KEYS[3]
local request, context, marks = cmsgpack.unpack(ARGV[1]), cmsgpack.unpack(ARGV[2]), ARGV[3]

local is_long_plan = context.staged_sizes and #marks > LIMIT.STAGED_FRAMES and request.type ~= 'load'
local part = is_long_plan and require('log.parts').open(ARGV[5]) or nil
local common, turns = require('redis.common'), require('log.turns')
local now_ms, digits = common.now_ms, common.digits

local IDEMPOTENCY_MS = 3600000
-- These count as use of a session, and so give it the policy's retention and limit on frames.
local IS_USE = {append = true, prompt = true, cancel = true, reply = true, create = true, import_turns = true}
local CREATES = {append = true, create = true, import_turns = true}

local has_paused = false -- Whether the state has this caller's own pause.

-- Run the commands, or plan them, and return the script's reply.
local function reply(commands, packed, field, record)
  if context.staged_sizes then return common.denial(commands) or {commands, packed, field, record} end
  return common.run_all(commands) or {packed, field, record}
end

-- A result that changes nothing can still rest on a write that Redis's replicas lack, such as "it is deleted".
-- From Redis 7.2 on, a WAIT covers that write only if this connection has written after it.
local function reply_unchanged(result)
  local format = context.is_replicated and redis.call('HGET', state_key, 'format')
  local command = has_paused and {'HDEL', state_key, 'pause'} or format and {'HSET', state_key, 'format', format}
  return reply({command or nil}, cmsgpack.pack(result))
end

local function refuse(code, detail)
  return reply_unchanged({refused = code, detail = detail})
end

-- A record waits in the state until it is in the lifecycle stream. lifecycle/outbox.py explains the guard.
local function outbox_field()
  if now_ms >= (context.guarded_until_ms or math.huge) then return nil end
  return 'e:' .. context.guard .. ':' .. digits(common.now_us)
end

local function delete(state)
  if redis.call('EXISTS', log, state_key) == 0 then return refuse('not_found') end
  local field = outbox_field()
  if not field then return refuse('unguarded') end
  local record = cmsgpack.pack({time_ms = now_ms, events = {{type = 'session_deleted'}, unpack(context.actions or {})}})
  -- The time must not lie before any of the session's offsets, even if a new primary's clock is slower.
  local deleted_ms = request.deleted_ms
    or math.max(now_ms, state:number('created') or 0, math.ceil((state:number('tail') or 0) / 1000))
  local commands = {{'HSET', state_key, 'format', FORMAT, 'deleted', digits(deleted_ms), field, record}}
  for _, name in ipairs(redis.call('HKEYS', state_key)) do
    local is_kept = name == 'format' or name == 'agent' or name == 'mover' or string.sub(name, 1, 2) == 'e:'
    if not (is_kept or string.sub(name, 1, 2) == 'f:') then commands[#commands + 1] = {'HDEL', state_key, name} end
  end
  require('log.folded').drop_before(state, math.huge, commands)
  commands[#commands + 1] = {'UNLINK', log}
  -- With an archive, the tombstone gets its expiry once the bucket has one too, however long that is down.
  commands[#commands + 1] = context.archives and not request.deleted_ms and {'PERSIST', state_key}
    or {'PEXPIRE', state_key, digits(deleted_ms + LIMIT.TOMBSTONE_MS - now_ms)}
  commands[#commands + 1] = {'SPUBLISH', context.channel, ''}
  commands[#commands + 1] = {'SPUBLISH', context.channel .. ':writer', ''}
  local result = {offset = 0, pool = state:get('agent'), notify = state:get('worker') and state:get('name')}
  return reply(commands, cmsgpack.pack(result), field, record)
end

local function leave(state)
  if request.worker and not state:get('w:' .. request.writer) then return refuse('not_held') end
  local commands = {}
  require('log.writers').forget(state, request.writer)
  state:add_writes(commands)
  return reply(commands, cmsgpack.pack({offset = 0}))
end

local function pause(state)
  local value = digits(now_ms + request.ms) .. ' ' .. context.staging_id
  return reply({state:get('format') and {'HSET', state_key, 'pause', value}}, cmsgpack.pack({offset = 0}))
end

-- Whether another writer has asked for a pause that still lasts. Any other pause goes with the next change.
local function is_paused(state)
  local until_ms, owner = string.match(state:get('pause'), '(%d+) (.*)')
  has_paused = owner == context.staging_id
  state:unset('pause')
  return not (has_paused or context.ignores_pause) and now_ms < tonumber(until_ms)
end

local function replay(stored)
  if string.sub(stored, 1, #context.digest) ~= context.digest then return refuse('key_reused') end
  local first = cmsgpack.unpack(string.sub(stored, #context.digest + 1))
  first.replayed = true
  return reply_unchanged(first)
end

-- A frame outside this call's part gets no text, since only the checks of the whole batch look at it.
local function read_frames()
  local frames, details = {}, ARGV[4] ~= '' and cmsgpack.unpack(ARGV[4]) or {}
  local staged = context.staged_sizes or {}
  local next_line = #staged + #ARGV - 4 < #marks and string.gmatch(ARGV[5], '[^\n]+')
  for i = 1, #marks do
    frames[i] = details[i] or {}
    frames[i].mark = string.sub(marks, i, i)
  end
  for i = part and part.first or 1, math.min(#marks, part and part.last or #marks) do
    local data = staged[i] and context.staging_id .. digits(i) or next_line and next_line() or ARGV[i - #staged + 4]
    frames[i].data, frames[i].bytes = data, staged[i] or #data
  end
  return frames
end

local function load(state)
  local field = outbox_field()
  local refusal, commands, result, record = require('log.loading')(log, state, request, context, read_frames(), field)
  if refusal then return refuse(refusal) end
  return reply(commands, cmsgpack.pack(result), record and field, record)
end

local function commit(change, result)
  local state = change.state
  local record = change:lifecycle_record(result)
  local field = record and outbox_field()
  if record and not field then return refuse('unguarded') end
  if record then state:set(field, record) end
  local commands = change:commands(IS_USE[request.type] and not result.refused)
  result.offset, result.retention_ms = change.tail, change.retention_ms or state:number('retention')
  result.updated_ms = (#change.added > 0 or result.created) and now_ms or nil
  result.added, result.pool, result.is_crowded = change.count, state:get('agent'), change.is_crowded or nil
  result.notify = change.notifies_holder and state:get('worker') and state:get('name') or nil
  if turns.open(state) then
    result.turn, result.prompt, result.cancelled = turns.open(state), state:get('prompt'), state:get('cancel') ~= nil
  end
  local packed = cmsgpack.pack(result)
  if idempotency_key and not result.refused then
    commands[#commands + 1] = {'SET', idempotency_key, context.digest .. packed, 'PX', IDEMPOTENCY_MS}
  end
  if #commands == 0 then return reply_unchanged(result) end
  return reply(commands, packed, field, record)
end

-- One more field here costs a tenth of reading it later, so these are all that an ordinary turn needs.
local state = require('log.state').open(state_key, {
  'format', 'deleted', 'closed', 'tail', 'phase', 'turn', 'prompt', 'deadline', 'waiting_since', 'suspension', 'holder',
  'cancel', 'replies', 'retention', 'policy', 'measured', 'uncut', 'pending', 'calls', 'queue', 'agent', 'spoke',
  'length', 'sub_agents_version', 'loader', 'pause', 'timing', 'writers', 'worker', 'hosts', 'attempt', 'steps',
  type(request.writer) == 'table' and 'w:' .. request.writer.id or 'prompt_title',
})
local format = state:number('format') or FORMAT
if format ~= FORMAT then
  return reply({}, cmsgpack.pack({refused = format > FORMAT and 'newer_format' or 'older_format', detail = digits(format)}))
end
-- A worker gets the same refusal for another pool's session as for one that does not exist.
if request.worker and state:get('agent') ~= request.worker.pool then return refuse('not_held') end
-- This refusal writes nothing, since any write would undo the other writer's plan.
if state:get('pause') and is_paused(state) then return reply({}, cmsgpack.pack({refused = 'paused'})) end
if request.type == 'load' then return load(state) end
if state:get('deleted') then return refuse('deleted') end
if request.type == 'pause' then return pause(state) end
if request.type == 'leave' then return leave(state) end
if request.type == 'delete' then return delete(state) end
if state:get('loader') then return refuse(CREATES[request.type] and 'exists' or 'not_found') end

local stored = idempotency_key and redis.call('GET', idempotency_key)
if stored then return replay(stored) end

local result = {}
if not state:get('format') then
  if redis.call('EXISTS', log) == 1 then
    if not require('log.rebuild')(log, state, context) then return refuse('bare_session') end
  elseif not CREATES[request.type] then
    return refuse('not_found')
  elseif context.is_redis_full or not context.may_create then
    return refuse(context.is_redis_full and 'redis_full' or 'unchecked')
  else
    result.created = true
    state:set('updated', now_ms)
    state:set('created', now_ms)
  end
  state:set('format', FORMAT)
end
if request.type == 'create' and not result.created then return refuse('exists') end

local change = require('log.change').begin(log, state, context, part)
if result.created then change:emit({type = 'session_created'}) end
result.refused, result.detail = require('log.operations')[request.type](change, request, read_frames(), result)
if result.refused == 'unfinished' then
  local commands, carried = require('log.parts').suspend(change)
  return reply(commands, '', carried)
end
if change.is_discarded or (result.refused and result.created) then return refuse(result.refused, result.detail) end
return commit(change, result)
