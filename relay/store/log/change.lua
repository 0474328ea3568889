-- One atomic change to a session: its new entries, its new state, and the events that say what happened.
--
-- The change is made in memory. Nothing is written before the commands from `Change:commands` are run.

local common, entries, sizes = require('redis.common'), require('log.entries'), require('log.sizes')
local turns = require('log.turns')
local now_ms, digits = common.now_ms, common.digits

local INLINE_BYTES = 32768 -- For a larger batch the live message is empty, and readers fetch the batch from the log.
local TRIMS_AT_ONCE = 10000 -- An append trims at most this many entries more than it adds.
local DOCUMENT_FIELDS = {'title', 'agent_title', 'prompt_title', 'metadata', 'config', 'queue', 'agent', 'imported'}

local Change = {}
Change.__index = Change

-- `context` is the `Context` of operations.py. `part` is given for a long plan, as parts.lua describes.
function Change.begin(log, state, context, part)
  local change = {log = log, state = state, context = context, part = part, added = {}, events = {}, forks = {}, count = 0}
  change.tail, change.due_before = state:number('tail') or 0, turns.open(state) and turns.due_at(state) or math.huge
  return setmetatable(change, Change)
end

function Change:emit(event)
  self.events[#self.events + 1] = event
end

-- The position that the first new entry follows. A stray bare entry keeps its place in the order.
local function find_tail(self)
  local stray = entries.last(self.log, '+', '(' .. entries.id_of(self.tail))
  if not stray then return digits(self.tail) end
  local offset, is_exact = entries.offset_of(stray[1])
  self.tail = offset
  self.state:set('unsized', offset)
  return is_exact and digits(offset) or stray[1]
end

local function add_usage(state, usage)
  local before, sums = string.gmatch(state:get('usage') or '', '%d+'), {}
  for i, tokens in ipairs(usage) do sums[i] = digits(tokens + (before() or 0)) end
  state:set('usage', table.concat(sums, ' '))
end

-- Take a title or a branch from a frame's note. `previous` is the last turn before the frame.
local function apply_note(self, frame, previous)
  local state, note = self.state, frame.note
  if note.is_info and note.title and note.title ~= (state:get('agent_title') or '') then
    state:set('agent_title', note.title ~= '' and note.title or nil)
  elseif note.revises_prompt then
    local revised = note.revises_prompt > 0 and note.revises_prompt or turns.open(state)
    if revised and revised == (state:number('title_turn') or state:number('first')) then
      state:set('prompt_title', note.title)
    end
  elseif frame.mark == MARK.PROMPT then
    if note.title and not state:get('prompt_title') then
      state:set('prompt_title', note.title)
      if frame.prev ~= '0' then state:set('title_turn', state:number('turn')) end
    end
    if turns.open(state) == frame.offset and note.parent and note.parent < previous then
      self.forks[#self.forks + 1] = string.format('%d %d %d\n', frame.offset, note.parent, previous)
      state:set('began', nil)
    end
  end
end

local function emit_for_frame(self, frame, turn, has_answered)
  if turn == frame.offset then self:emit({type = 'turn_started', turn = turn}) end
  if frame.mark == MARK.ASK then self:emit({type = 'request_opened', turn = turn, offset = frame.offset}) end
  if has_answered then self:emit({type = 'request_answered', turn = turn, offset = frame.offset}) end
  local timed = turn and turns.time(self.state, frame, turn)
  if timed then self:emit(timed) end
  if timed and timed.usage then add_usage(self.state, timed.usage) end
end

-- Add a frame {data, bytes, mark, key, id, note, by}. Returns whether it answered a request.
-- `rules` are those of `turns.fold`, and may be left out for a frame of the client or of the relay.
function Change:add(frame, rules)
  local state = self.state
  rules = rules or {}
  rules.cancel_ms = self.context.cancel_ms
  frame.prev = #self.added > 0 and digits(self.tail) or find_tail(self)
  self.follows = self.follows or self.tail
  -- Offsets go by the clock, so that a failover or a delete does not hand out an old one again.
  self.tail = math.max(common.now_us, self.tail + 1)
  local open_before, last_before = turns.open(state), state:number('turn') or 0
  local has_answered = turns.fold(state, frame, self.tail, rules)
  frame.offset, frame.bytes, frame.turn = self.tail, frame.bytes or #frame.data, turns.for_entry(state)
  self.added[#self.added + 1], self.count = frame, self.count + 1
  if not self.is_import then emit_for_frame(self, frame, open_before or turns.open(state), has_answered) end
  if state:number('turn') == frame.offset then
    state:set('began', string.format('%d %s %d', frame.offset, frame.prev, last_before))
  end
  if frame.note then apply_note(self, frame, last_before) end
  if frame.prev == '0' then state:set('first', self.tail) end
  return has_answered
end

-- Iterates over the numbers and the frames to add, from the number `from`. A long plan takes only one part of them in
-- each call. If more parts follow, the change then `is_unfinished`, and its operation must return at once.
function Change:each(frames, from)
  local last = #frames
  if self.part and from <= last then
    require('log.parts').resume(self)
    from, last = math.max(from, self.part.first), math.min(last, self.part.last)
    self.is_unfinished = last < #frames
  end
  return function(_, i)
    if i < last then return i + 1, frames[i + 1] end
  end, nil, from - 1
end

-- End the open turn in place of its writer, and fence the lease's holder. With a `message`, the ending is an error.
function Change:end_turn(reason, message)
  local state, holder = self.state, self.state:get('holder')
  local outcome = message
    and '"error":{"code":-32603,"message":"' .. message .. '","data":{"reason":"' .. reason .. '"}}'
    or '"result":{"stopReason":"' .. reason .. '"}'
  local data = '{"jsonrpc":"2.0","id":' .. (state:get('prompt') or state:get('turn')) .. ',' .. outcome .. '}'
  if holder then
    require('log.writers').record(state, holder, reason)
    state:set('hosts', nil)
    self.notifies_holder = true
  end
  self:add({data = data, mark = MARK.END, key = reason, by = holder and holder .. ' ' .. reason})
end

-- Take the running turn from its worker, and have it wait for another. The worker is fenced first, so it can add
-- nothing more. A turn that was cancelled, or that has had its last attempt, ends instead.
function Change:release(cause)
  local state = self.state
  local attempt, retries = state:number('attempt') or 1, state:number('retries') or 0
  local next_attempt = cause == 'hand_over' and attempt or attempt + 1
  if retries > 0 and state:get('cancel') then return self:end_turn('cancelled') end
  if retries == 0 or next_attempt > retries + 1 then
    local when = attempt > 1 and 'in each of ' .. attempt .. ' attempts.' or 'before the turn ended.'
    return self:end_turn('worker_lost', 'The worker was lost ' .. when)
  end
  local pending = state:list('pending')
  if state:get('hosts') then -- An agent's process has died with its worker, and no other could take its answers.
    for id in pending:each() do
      local data = '{"jsonrpc":"2.0","id":' .. id .. ',"result":{"outcome":{"outcome":"cancelled"},"action":"cancel"}}'
      self:add({data = data, mark = MARK.ANSWER, key = id})
    end
  end
  require('log.writers').record(state, state:get('holder'), cause)
  state:set('hosts', nil)
  -- A turn that is handed over would have finished otherwise, so a slow deploy must not end it.
  local answer_ms = state:number('answer_ms')
  local wait_ms = math.max(state:number('queue_ms'), cause == 'hand_over' and answer_ms or 0)
  if pending.count > 0 then turns.suspend(state, answer_ms) else turns.retry(state, self.tail, wait_ms) end
  state:set('attempt', next_attempt)
  state:set('retried', next_attempt > attempt and 1 or nil)
  self.notifies_holder = true
  self:emit({type = 'turn_retried', turn = turns.open(state), attempt = next_attempt, cause = cause})
end

-- Since when, in ms, the open turn has been waiting for a worker, if it is.
function Change:waiting_since_ms()
  local offset = self.state:number('waiting_since')
  return offset and math.floor(offset / 1000)
end

-- Work that was waiting in a backup may have been done since. install/rollbacks.py explains the next three functions.
function Change:is_restored(waiting_since_ms)
  return waiting_since_ms and waiting_since_ms < (self.context.restored_ms or 0)
end

function Change:may_be_restored(waiting_since_ms)
  return waiting_since_ms and waiting_since_ms < (self.context.doubted_ms or 0)
end

function Change:end_as_restored()
  self:end_turn('restored', 'This was not run, since it may have run before the log was restored.')
end

-- End a turn whose cancel timeout has passed, or that must not run after a restore. Any change does this.
function Change:end_if_cancelled()
  if now_ms >= (self.state:number('cancel') or math.huge) then return self:end_turn('cancelled') end
  if self:is_restored(self:waiting_since_ms()) then return self:end_as_restored() end
end

-- Also end or retry a turn that is past its deadline. A writer that only continues its turn does not call this.
function Change:end_if_overdue()
  local state, context = self.state, self.context
  self:end_if_cancelled()
  if not turns.open(state) or now_ms < turns.due_at(state) then return end
  -- A process that has been connected for less than a lease cannot distinguish a dead worker from an outage.
  if context.connected_ms < (state:get('holder') and state:number('lease') or context.lease_ms) then return end
  -- Nor can one that is no replica, if the holder writes through the replicas: they may all be away.
  if state:get('holder') and state:get('relayed') and not context.is_relay then return end
  local phase = turns.phase(state)
  if phase == 'running' then return self:release('worker_lost') end
  if phase == 'suspended' then return self:end_turn('permission_timeout', 'Nobody answered in time.') end
  self:end_turn('no_worker', turns.is_reserved(state) and 'No worker took the turn on.' or 'No worker took the prompt.')
end

-- A session that has no archive and no limit on its frames is never trimmed, so it must stop somewhere.
function Change:is_full()
  return not (self.context.archives or self.context.max_frames) and redis.call('XLEN', self.log) >= LIMIT.FRAMES
end

-- Whether the caller's policy is as new as any that the session has seen.
local function knows_policy(self)
  return (self.context.policy or -1) >= (self.state:number('policy') or 0)
end

-- Add an XADD for each new entry, and note the entries' sizes and forks in the state.
function Change:add_entries(commands)
  local state, log, added = self.state, self.log, self.added
  if #added == 0 then return end
  for _, entry in ipairs(added) do
    local xadd = {
      'XADD', log, entries.id_of(entry.offset),
      'frame', entry.data, 'prev', entry.prev, 'turn', entry.turn, 'mark', entry.mark, entry.key and 'key', entry.key,
    }
    if entry.by then xadd[#xadd + 1], xadd[#xadd + 2] = 'by', entry.by end
    commands[#commands + 1] = xadd
  end
  sizes.note(state, self.follows, added)
  if #self.forks > 0 then state:set('forks', (state:get('forks') or '') .. table.concat(self.forks)) end
end

local function store_entries(self, commands, is_use)
  local state, log, count = self.state, self.log, self.count
  self:add_entries(commands)
  local length = redis.call('XLEN', log) + count
  local untrimmed = math.max(length, (state:number('length') or 0) + count) -- Another program may have trimmed.
  -- With an archive, finished turns are moved from half the limit on, and have until twice the limit for that.
  local archives, most = self.context.archives, knows_policy(self) and self.context.max_frames or math.huge
  self.is_crowded = archives and 2 * length > math.min(most, LIMIT.FRAMES)
    and (not turns.open(state) or (state:number('ending') or 0) > (state:number('archived') or 0))
  most = archives and 2 * most or most
  if is_use and length > most then
    length = math.max(most, length - count - TRIMS_AT_ONCE)
    if archives then state:set('trimmed', 1) end
    commands[#commands + 1] = {'XTRIM', log, 'MAXLEN', length}
  end
  if length < untrimmed then state:set('trims', (state:number('trims') or 0) + untrimmed - length) end
  state:set('length', length)
  state:set('tail', self.tail)
  state:set('updated', now_ms)
end

local function renew_expiry(self, commands)
  local state = self.state
  self.retention_ms = state:number('retention')
  if self.retention_ms and turns.is_reserved(state) then -- A session does not expire while it waits for a person.
    self.retention_ms = self.retention_ms + math.max(0, state:number('deadline') - now_ms)
  end
  if self.keeps_expiry or not (self.retention_ms or state.changed.retention) then return end
  for _, key in ipairs({state.key, self.log}) do
    commands[#commands + 1] = self.retention_ms and {'PEXPIRE', key, digits(self.retention_ms)} or {'PERSIST', key}
  end
end

-- The message for readers: the new entries, or an empty one that has them read the log. Nil if there is no news.
local function live_message(self)
  local state, added, bytes = self.state, self.added, 0
  local due = turns.open(state) and turns.due_at(state)
  for _, entry in ipairs(added) do bytes = bytes + entry.bytes + LIMIT.ENTRY_BYTES end
  if #added > 0 and bytes <= INLINE_BYTES and not (state.changed.closed or self.context.staged_sizes) then
    local lines = {added[1].prev .. ' ' .. (due and digits(due - now_ms) or '-')}
    for i, entry in ipairs(added) do
      lines[i + 1] = digits(entry.offset) .. ' ' .. entry.turn .. ' ' .. entry.mark .. ' ' .. entry.data
    end
    return table.concat(lines, '\n')
  end
  if #added > 0 or state.changed.closed or state.changed.format or (due and due < self.due_before) then return '' end
end

-- When the scheduler must look at the session, if that is sooner than it had to before this change.
local function wake_at(self)
  local state, changed = self.state, self.state.changed
  if not turns.open(state) then return state:get('queue') and (changed.phase or changed.queue) and now_ms or nil end
  if changed.phase and turns.phase(state) == 'waiting' and turns.is_reserved(state) then return now_ms end
  return (changed.phase or turns.due_at(state) < self.due_before) and turns.due_at(state) or nil
end

-- The record for the lifecycle stream, in msgpack: a `Change` of events.py. Nil if there is nothing to report.
function Change:lifecycle_record(result)
  local state = self.state
  local earlier = self.part and self.part.event_count or 0
  local is_updated = #self.events + earlier == 0
    and (state.changed.format or state.changed.pending or (state.lists.pending or {}).changed)
  for _, name in ipairs(DOCUMENT_FIELDS) do is_updated = is_updated or state.changed[name] end
  if is_updated then self:emit({type = 'session_updated'}) end
  for _, action in ipairs(not result.refused and self.context.actions or {}) do self:emit(action) end
  local at = wake_at(self)
  if not at and #self.events + earlier == 0 then return nil end
  local record = {
    time_ms = now_ms, events = self.events, wake_at_ms = at, pool = state:get('agent'),
    turn = turns.open(state), queued = result.queued,
  }
  return earlier > 0 and require('log.parts').pack_record(self.part, record) or cmsgpack.pack(record)
end

-- The commands that store the change and publish it. If it `is_use` of the session, the policy takes effect.
function Change:commands(is_use)
  local state, channel, commands = self.state, self.context.channel, {}
  if #self.added > 0 then store_entries(self, commands, is_use) end
  if is_use and next(state.changed) and knows_policy(self) then
    state:set('retention', self.context.retention_ms)
    state:set('policy', self.context.policy)
  end
  state:add_writes(commands)
  if #commands == 0 then return commands end
  renew_expiry(self, commands)
  local message = live_message(self)
  if message then commands[#commands + 1] = {'SPUBLISH', channel, message} end
  if self.notifies_holder then commands[#commands + 1] = {'SPUBLISH', channel .. ':writer', ''} end
  return commands
end

return Change
