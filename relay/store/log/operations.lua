-- The operations that change a living session. Each has a type of the same name in operations.py.
--
-- An operation gets the change, its own request, its frames and the result to fill in. It returns nothing, or a
-- refusal's code and detail. A refusal keeps the change, which has then at most ended an overdue turn. An operation
-- that refuses after it has added frames calls `discard`.

local common, turns = require('redis.common'), require('log.turns')

local operations = {}

local function discard(change, code)
  change.is_discarded = true
  return code
end

-- The prompts that wait for the open turn. `queue` lists them in msgpack, each as {id, text, note, queue_ms, at,
-- bytes}. `q:ID` has a prompt's frame, and `qc:ID` its claims. One that interrupts also has its `cancel` frame. Those come
-- first, in the order sent.
local function read_queue(state)
  return state:get('queue') and cmsgpack.unpack(state:get('queue')) or {}
end

local function write_queue(state, queue)
  state:set('queue', #queue > 0 and cmsgpack.pack(queue) or nil)
end

local function remove_queued(state, id)
  local queue = read_queue(state)
  for place, prompt in ipairs(queue) do
    if prompt.id == id then
      state:unset('q:' .. id)
      state:set('qc:' .. id, nil)
      table.remove(queue, place)
      write_queue(state, queue)
      return true
    end
  end
  return false
end

local function has_too_many_forks(state, prompt)
  return prompt.note.parent and select(2, string.gsub(state:get('forks') or '', '\n', '')) >= LIMIT.FORKS
end

-- A worker that has just claimed a turn needs its prompt next. A large one stays out of Lua, and the worker reads it.
local function add_prompt(change, result)
  local turn = turns.open(change.state)
  local bytes = change.state:get('prompt') and require('log.sizes').of(change.state, turn)
  if bytes and bytes <= LIMIT.SMALL_PAGE_BYTES then
    result.prompt_frame, result.claims = require('log.entries').frame_at(change.log, turn), change.state:get('claims')
  end
end

function operations.append(change, request, frames, result)
  local state, writers, writer = change.state, require('log.writers'), request.writer
  if #frames > 0 and state:get('sub_agents_version') ~= request.sub_agents_seen then
    return discard(change, 'sub_agents'), state:get('sub_agents')
  end
  local holder, wants_lease = state:get('holder'), writer and writer.lease > 0
  local contends = holder or turns.is_reserved(state) or wants_lease
  for _, frame in ipairs(frames) do contends = contends or frame.mark == MARK.PROMPT end
  if contends and not (writer and writer.id == holder) then change:end_if_overdue() else change:end_if_cancelled() end
  if wants_lease and change:may_be_restored(change:waiting_since_ms()) then return 'in_doubt' end

  local batch, code, detail = writers.admit(state, request, frames)
  if not batch then return code, detail end
  local turn, last_turn = turns.open(state), state:get('turn')
  code = writers.add(change, batch, request.records_only)
  if code then return discard(change, code) end
  if request.sub_agents then
    state:set('sub_agents', request.sub_agents[1])
    state:set('sub_agents_version', request.sub_agents[2])
  end
  if not turn and state:get('turn') ~= last_turn and change:is_full() then return discard(change, 'session_full') end
  if turns.open(state) then
    writers.update_lease(state, batch, turns.open(state) ~= turn, change.context)
    change:end_if_cancelled()
  end
  if request.worker and request.turn and not holder and state:get('holder') then add_prompt(change, result) end
  result.replies, result.received, result.large_reply = writers.replies(change.log, state, writer)
end

function operations.prompt(change, request, frames, result)
  local state, prompt = change.state, frames[1]
  if has_too_many_forks(state, prompt) then return 'too_many_forks' end
  change:end_if_overdue()
  if state:get('closed') then return 'closed' end
  if request.replay_only or turns.open(state) or state:get('queue') then return 'turn_running' end
  if change:is_full() then return 'session_full' end
  change:add(prompt, {queue_ms = request.queue_ms})
  state:set('claims', request.claims)
  result.after = tonumber(prompt.prev) or prompt.offset - 1
end

-- The refusal, if any, of a client's frame for `turn`. Without `turn`, the frame is for any turn.
local function refuse_for_turn(change, turn)
  local state = change.state
  if state:get('holder') or turns.is_reserved(state) then change:end_if_overdue() else change:end_if_cancelled() end
  if state:get('closed') then return 'closed' end
  return turn and turn ~= turns.open(state) and 'turn_ended' or nil
end

local function add_for_holder(change, frame)
  change:add(frame)
  change.notifies_holder = change.state:get('holder') ~= nil
  change:end_if_cancelled()
end

function operations.cancel(change, request, frames)
  local refusal = refuse_for_turn(change, request.turn) or (not turns.open(change.state) and 'turn_ended')
  if refusal then return refusal end
  add_for_holder(change, frames[1])
end

function operations.reply(change, request, frames)
  local refusal = refuse_for_turn(change, request.turn)
  if refusal then return refusal end
  if not change.state:list('pending'):get(frames[1].key) then return 'not_pending' end
  add_for_holder(change, frames[1])
end

-- The first frame is the prompt. A prompt that interrupts has a cancel as its second frame.
function operations.enqueue(change, request, frames, result)
  local state, prompt, cancel = change.state, frames[1], frames[2]
  if has_too_many_forks(state, prompt) then return 'too_many_forks' end
  if state:get('closed') then return 'closed' end
  if change:is_full() then return 'session_full' end
  change:end_if_overdue()
  local queue = read_queue(state)
  if #queue >= LIMIT.QUEUED then return 'queue_full' end
  local id, place = string.sub(prompt.key, 2, -2), #queue + 1 -- The id is the relay's own, with no escape in it.
  while cancel and place > 1 and not queue[place - 1].cancel do place = place - 1 end
  table.insert(queue, place, {
    id = id, text = prompt.note.title or '', note = prompt.note, queue_ms = request.queue_ms,
    at = common.now_ms, bytes = prompt.bytes, cancel = cancel and cancel.data,
  })
  write_queue(state, queue)
  state:set('q:' .. id, prompt.data)
  state:set('qc:' .. id, request.claims)
  result.queued = id
  if cancel and turns.open(state) and not state:get('cancel') then add_for_holder(change, cancel) end
end

function operations.unqueue(change, request)
  change.keeps_expiry = true
  return not remove_queued(change.state, request.prompt) and 'not_queued' or nil
end

function operations.start_queued(change, request, frames)
  local state = change.state
  if turns.open(state) then return 'turn_running' end
  local first, second = unpack(read_queue(state))
  if not first or first.id ~= request.prompt then return 'not_queued' end
  local is_restored = change:is_restored(first.at or 0)
  if not is_restored and change:may_be_restored(first.at or 0) then return 'in_doubt' end
  if not frames[1] and (first.bytes or 0) > LIMIT.STAGED_BYTES then return 'needs_frame', common.digits(first.bytes) end
  local prompt = frames[1] or {data = state:get('q:' .. first.id), mark = MARK.PROMPT}
  prompt.key, prompt.note = '"' .. first.id .. '"', first.note
  state:set('claims', state:get('qc:' .. first.id))
  remove_queued(state, first.id)
  change:add(prompt, {queue_ms = first.queue_ms})
  if is_restored then return change:end_as_restored() end
  -- A prompt that interrupts must not wait for this one's answer. A worker still gets the turn, to wind it down.
  if second and second.cancel then
    change:add({data = second.cancel, mark = MARK.CANCEL})
    state:set('cancel', common.now_ms + change.context.cancel_ms)
  end
end

-- `s:N` has the record of the turn's Nth step. Each holder numbers its own, so that a repeat stores nothing.
local function add_step(change, request)
  local state, count = change.state, change.state:number('steps') or 0
  if request.number <= (state:number('step_number') or 0) then return end
  local bytes = (state:number('step_bytes') or 0) + #request.step
  if count >= LIMIT.STEPS or bytes > LIMIT.STEPS_BYTES then return 'too_many_steps' end
  if change.context.is_redis_full then return 'redis_full' end
  state:set('s:' .. count + 1, request.step)
  state:set('steps', count + 1)
  state:set('step_number', request.number)
  state:set('step_bytes', bytes)
end

function operations.checkpoint(change, request)
  local state = change.state
  change.keeps_expiry = true
  if state:get('worker') ~= request.worker.digest or not (state:get('holder') or state:get('hosts')) then
    return 'not_held'
  end
  if state:get('holder') ~= request.writer or turns.open(state) ~= request.turn then return 'turn_ended' end
  local refusal = request.step and add_step(change, request)
  if refusal then return refusal end
  state:set('carried', request.carried)
  if request.usage then turns.note_usage(state, request.usage) end
  if request.release then change:release(request.release) end
end

function operations.create(change, request)
  change.state:set('agent', request.agent)
  for name, value in pairs(request.fields) do change.state:set(name, value ~= '' and value or nil) end
end

-- No turn here ever waits for a worker, and none is reported as having run.
function operations.import_turns(change, request, frames)
  local state, context = change.state, change.context
  if state:get('imported') == request.digest then return discard(change, 'repeated') end
  if state:get('turn') or (state:get('agent') or request.agent) ~= request.agent then return 'exists' end
  if state:get('closed') then return 'closed' end
  local kept = (context.max_frames or math.huge) * (context.archives and 2 or 1) - redis.call('XLEN', change.log)
  if #frames > kept then return discard(change, 'too_many_frames') end
  change.is_import = true
  for _, frame in change:each(frames, 1) do change:add(frame, {announces = true}) end
  if change.is_unfinished then return 'unfinished' end
  if turns.open(state) or state:list('pending').count > 0 then return discard(change, 'unfinished_import') end
  operations.create(change, request)
  state:set('imported', request.digest)
end

function operations.change_pool(change, request)
  local state = change.state
  if state:get('agent') == request.agent then return end
  if state:get('closed') then return 'closed' end
  if change.tail ~= request.tail then return 'changed' end
  if state:get('queue') or (turns.open(state) and turns.phase(state) ~= 'waiting') then return 'turn_running' end
  if turns.open(state) then change:end_turn('cancelled') end
  for _, name in ipairs({'worker', 'hosts', 'name', 'context'}) do state:set(name, nil) end
  state:set('agent', request.agent)
  state:set('revised', common.now_ms)
end

function operations.update(change, request)
  local state = change.state
  change.keeps_expiry = true
  for name, value in pairs(request.expected) do
    if (state:get(name) or '') ~= value then return 'changed' end
  end
  for name, value in pairs(request.fields) do
    if (state:get(name) or '') ~= value then state:set(name, value ~= '' and value or nil) end
  end
  -- An update adds no entry, so a restore needs this time to decide whether Redis or the manifest is newer.
  if next(state.changed) then state:set('revised', common.now_ms) end
end

-- `v:TURN` has a line for each subject, as protocol/feedback.py describes it. Without a `line`, the subject's is removed.
function operations.rate(change, request)
  local state, field = change.state, 'v:' .. common.digits(request.turn)
  change.keeps_expiry = true
  local text = state:get(field) or ''
  local start = string.find('\n' .. text, '\n' .. request.whose, 1, true)
  local old = start and string.match(text, '^[^\n]*\n', start) or ''
  local new = request.line and request.line .. common.digits(common.now_ms) .. ']\n' or ''
  if old == new or (request.line and string.sub(old, 1, #request.line) == request.line) then return end
  local count = (state:number('ratings') or 0) + (request.line and 1 or 0) - (start and 1 or 0)
  local bytes = (state:number('rating_bytes') or 0) + #new - #old
  if #new > #old and (count > LIMIT.RATINGS or bytes > LIMIT.RATING_BYTES) then return 'feedback_full' end
  text = (start and string.sub(text, 1, start - 1) .. string.sub(text, start + #old) or text) .. new
  state:set(field, text ~= '' and text or nil)
  state:set('ratings', count > 0 and count or nil)
  state:set('rating_bytes', count > 0 and bytes or nil)
  state:set('revised', common.now_ms)
  change:emit({type = 'feedback_given', turn = request.turn, subject = request.subject, rating = request.rating})
end

function operations.close(change)
  local state = change.state
  if turns.open(state) then change:end_turn('cancelled') end
  for _, prompt in ipairs(read_queue(state)) do remove_queued(state, prompt.id) end
  if state:get('closed') then return end
  change:emit({type = 'session_closed'})
  state:set('closed', 1)
  state:set('revised', common.now_ms)
end

function operations.settle(change)
  change:end_if_overdue()
end

return operations
