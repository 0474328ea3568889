-- The rules for a writer's batch: which of its frames are new, whether they may be stored, and who holds the lease.
--
-- A writer that numbers its frames is a `Writer` of protocol/writes/appends.py. The state's field `w:ID` has the number of
-- its last frame, or the reason why it was fenced. A plain HTTP writer has no numbers, and holds no lease.

local common, entries, turns = require('redis.common'), require('log.entries'), require('log.turns')
local digits = common.digits

local FROM_CLIENT = {[MARK.PROMPT] = true, [MARK.ANSWER] = true, [MARK.CANCEL] = true, [MARK.CLIENT] = true}
local REPLY_BYTES = 1024 * 1024 -- The holder gets this much in one result, and asks again for the rest.
-- A writer that finishes in good order leaves. Any other is forgotten only once it has long been silent and many
-- writers have come after it, since a forgotten writer's retry would be stored twice.
local KEPT_WRITERS, SILENT_MS, EXACT_MS, FORGOTTEN_AT_ONCE = 32, 600000, 60000, 100

local writers = {}

function writers.forget(state, id)
  if id == state:get('holder') then return end
  state:set('w:' .. id, nil)
  state:list('writers'):remove(id)
end

-- Note a writer's last number, or why it is fenced.
function writers.record(state, id, value)
  state:set('w:' .. id, value)
  local seen = state:list('writers')
  if (tonumber(seen:get(id)) or 0) > common.now_ms - EXACT_MS then return end
  seen:put(id, digits(common.now_ms))
  local least = math.max(KEPT_WRITERS, seen.count - FORGOTTEN_AT_ONCE)
  for other, at in seen:each() do
    if seen.count <= least or tonumber(at) > common.now_ms - SILENT_MS then break end
    writers.forget(state, other)
  end
end

-- Which frame is the first that is not stored yet, and whether some before it are lost. Or nil and a refusal.
local function find_new(state, writer)
  if not writer then return {from = 1} end
  local stored = state:get('w:' .. writer.id) or '0'
  if not tonumber(stored) then return nil, 'fenced', stored end
  local expected = stored + 1
  if writer.number <= expected then return {from = expected - writer.number + 1} end
  if writer.hole then return {from = 1, hole = true} end
  return nil, 'behind', digits(expected)
end

-- Whether the turn belongs to another writer than this one, or to the worker that is to resume it.
local function is_outsider(state, batch)
  if turns.is_reserved(state) then return not batch.resumes end
  return (state:get('holder') or batch.writer_id) ~= batch.writer_id
end

-- Note which worker has the session, if the writer that claims its turn is one.
local function note_worker(state, worker)
  state:set('worker', worker and worker.digest)
  state:set('hosts', worker and worker.hosts and 1 or nil)
  if worker then state:set('name', worker.name) end
end

-- A worker may claim a waiting turn, write to the turn that it holds, and write between turns while it hosts the
-- session's agent. A writer that has written before may also check that the log still has its frames.
local function admit_worker(state, operation, batch)
  local worker, last = operation.worker, batch.frames[#batch.frames]
  local finishes = last and (last.mark == MARK.END or (last.note and last.note.suspend_ms))
  if operation.turn and (batch.resumes or turns.phase(state) == 'waiting') and (batch.lease_ms or finishes) then
    note_worker(state, worker)
    return true
  end
  if state:get('worker') == worker.digest and (state:get('hosts') or state:get('holder') == batch.writer_id) then
    return true
  end
  return not (last or batch.lease_ms or batch.hole) and state:get('w:' .. batch.writer_id) ~= nil
end

-- Returns the batch that may be stored, or nil, a refusal's code and its detail. `operation` is an `Append`.
function writers.admit(state, operation, frames)
  local writer = operation.writer
  local batch, code, detail = find_new(state, writer)
  if not batch then return nil, code, detail end
  batch.frames, batch.writer, batch.writer_id, batch.worker = frames, writer, writer and writer.id, operation.worker
  batch.lease_ms = writer and writer.lease > 0 and math.ceil(writer.lease * 1000)
  batch.resumes = writer and (batch.lease_ms or #frames > 0) and writer.resume_token == state:number('waiting_since')
  batch.is_from_agent, batch.had_requests = batch.hole, state:get('pending')
  local outsider = is_outsider(state, batch)
  for i = batch.from, #frames do
    local frame = frames[i]
    if outsider and frame.id and state:list('pending'):get(frame.id) then -- Only the holder speaks for the agent.
      frame.mark, frame.key, frame.id = MARK.ANSWER, frame.id, nil
    end
    batch.is_from_agent = batch.is_from_agent or not (FROM_CLIENT[frame.mark] or (frame.note and frame.note.is_info))
  end
  if #frames > 0 and batch.from > #frames then -- All of it is stored already.
    -- A late repeat may renew its writer's lease, but must not claim a turn that has started since.
    if state:get('holder') ~= batch.writer_id then batch.lease_ms, batch.resumes = nil, nil end
    return batch
  end

  if state:get('closed') then return nil, 'closed' end
  if operation.turn and operation.turn ~= turns.open(state) then return nil, 'turn_ended' end
  if outsider and (batch.is_from_agent or batch.lease_ms) then
    -- The detail is never the holder's id, with which anyone could write as the holder.
    return nil, 'lease_held', turns.is_reserved(state) and 'its suspension' or state:get('name') or 'another writer'
  end
  if operation.worker and not admit_worker(state, operation, batch) then return nil, 'not_held' end
  if batch.resumes then turns.keep_running(state, batch.lease_ms or 0) end
  return batch
end

-- Whether a worker or another writer would act on this frame, if it is a prompt, a cancel or an answer. In a pool's
-- session that is always so, except for a numbered writer's own turn and its own requests. The requests count
-- separately because a stdio agent also asks between turns.
local function is_for_another(state, batch, frame)
  if is_outsider(state, batch) then return true end
  if not state:get('agent') then return false end
  -- The requests that are open for a worker which holds or hosts the session are its own agent's.
  if batch.worker and frame.mark ~= MARK.PROMPT and frame.mark ~= MARK.CANCEL then return false end
  if not batch.writer or turns.phase(state) == 'waiting' then return true end
  local asked_at = tonumber(state:list('pending'):get(frame.id or frame.key))
  return asked_at and asked_at <= (state:number(state:get('holder') and 'held_after' or 'tail') or 0)
end

-- Add the batch to the change. After a refusal, whose code this returns, the change must not be written.
function writers.add(change, batch, records_only)
  local state, frames, writer, id = change.state, batch.frames, batch.writer, batch.writer_id
  local turn = turns.open(state)
  local grows = batch.hole and not turn
  -- A hole may have swallowed the start of the turn, which the next content must then make up for.
  local rules = {writer = id, announces = writer and not batch.hole}
  if batch.hole then change:add({data = '', mark = MARK.HOLE, by = id .. ' ' .. digits(writer.number - 1)}, rules) end
  for i, frame in change:each(frames, batch.from) do
    frame.by = writer and i == #frames and id .. ' ' .. digits(writer.number + i - 1)
    local is_foreign = records_only and frame.mark ~= MARK.CONTENT and is_for_another(state, batch, frame)
    local is_for_holder = change:add(frame, rules) or (frame.mark == MARK.CANCEL and turn)
    if is_foreign and (is_for_holder or frame.mark == MARK.PROMPT) then return 'forbidden' end
    if frame.mark == MARK.ASK and state:list('pending').count > LIMIT.PENDING then return 'too_many_pending' end
    if is_for_holder and (state:get('holder') or id) ~= id then change.notifies_holder = true end
    grows = grows or not is_for_holder
  end
  if change.is_unfinished then return 'unfinished' end
  -- A full Redis lets an open turn be answered, cancelled and ended, and nothing else grow.
  local has_ended = turn and not turns.open(state) and state:number('turn') == turn
  if change.context.is_redis_full and grows and not has_ended then return 'redis_full' end
  if writer and (batch.hole or #frames > 0) then
    writers.record(state, id, math.max(writer.number + #frames, batch.hole and 0 or batch.from + writer.number - 1) - 1)
  end
end

-- Set the open turn's holder and deadline. `has_started` says whether this batch has started that turn.
function writers.update_lease(state, batch, has_started, context)
  if is_outsider(state, batch) then return end
  local last = batch.from <= #batch.frames and batch.frames[#batch.frames]
  if last and last.note and last.note.suspend_ms then
    turns.keep_running(state, 0)
    turns.suspend(state, last.note.suspend_ms)
  elseif batch.lease_ms then
    if not state:get('holder') then
      state:set('holder', batch.writer_id)
      state:set('name', batch.writer.name)
      note_worker(state, batch.worker)
      state:set('lease', batch.lease_ms)
      local retries = batch.worker and state:get('queue_ms') and batch.writer.retries
      state:unset_all({'step_number', 'retries', 'answer_ms', 'relayed', 'held_after'})
      state:set('retries', retries and retries.count or nil)
      state:set('answer_ms', retries and math.ceil(retries.answerSeconds * 1000) or nil)
      state:set('relayed', context.is_relay and 1 or nil)
      -- Requests up to here are not the new holder's.
      state:set('held_after', batch.had_requests and state:get('tail'))
    end
    turns.keep_running(state, batch.lease_ms)
  elseif batch.writer and turns.phase(state) == 'waiting' then
    return -- A late update from the previous turn must not be taken for a worker's claim of this one.
  elseif not state:get('holder') and (has_started or batch.is_from_agent or (#batch.frames == 0 and not batch.writer)) then
    turns.keep_running(state, context.timeout_ms)
  end
end

-- For the holder: the answers to its requests, and the last one's offset. An answer is repeated until the holder
-- acknowledges it in `received`. A large answer comes last, and only as its offset and size, for the caller to read.
function writers.replies(log, state, writer)
  if not (writer and state:get('holder') == writer.id and state:get('replies')) then return end
  local replies, last, large, unread, bytes = nil, nil, nil, {}, 0
  for offset in string.gmatch(state:get('replies'), '%d+') do
    if tonumber(offset) > writer.received then
      unread[#unread + 1] = offset .. '\n'
      local size = bytes < REPLY_BYTES and (require('log.sizes').of(state, tonumber(offset)) or 0)
      if size and size > REPLY_BYTES then
        last, large, bytes = tonumber(offset), {tonumber(offset), size}, bytes + size
      elseif size then
        local frame = entries.frame_at(log, offset)
        replies, last, bytes = replies or {}, tonumber(offset), bytes + #(frame or '')
        replies[#replies + 1] = frame
      end
    end
  end
  state:set('replies', #unread > 0 and table.concat(unread) or nil)
  return replies, last, large
end

return writers
