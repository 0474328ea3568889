-- A session's turn: its phase, its deadline, its open requests and its timings.
--
-- protocol/turns.py explains the phases, and has the table of transitions that this module is given.
-- A frame here is {mark, key, id, note}, as `MarkedFrame` there describes it.

local common = require('redis.common')
local now_ms, digits = common.now_ms, common.digits

local NEXT_PHASE = TRANSITIONS
local OF_ONE_TURN = {
  'prompt', 'deadline', 'holder', 'relayed', 'cancel', 'replies', 'suspension', 'waiting_since', 'claims',
  'queue_ms', 'retries', 'answer_ms', 'attempt', 'retried', 'carried', 'steps', 'step_bytes', 'step_number',
}

local NO_NOTE = {}

local turns = {}

function turns.phase(state)
  return state:get('phase') or 'idle'
end

-- The id of the turn that has started and not ended, if there is one.
function turns.open(state)
  return state:get('phase') and state:number('turn')
end

-- The turn as an entry stores it: the id of an open turn, minus that of the last one, or 0 before the first.
function turns.for_entry(state)
  local turn = state:get('turn')
  return turn and (state:get('phase') and turn or '-' .. turn) or '0'
end

-- The inverse of `for_entry`, for a state that is made anew from the log.
function turns.from_entry(state, turn)
  state:set('turn', turn ~= 0 and math.abs(turn) or nil)
  state:set('phase', turn > 0 and 'running' or nil)
end

local function move(state, transition)
  local phase = assert(NEXT_PHASE[turns.phase(state)][transition], 'no such transition')
  state:set('phase', phase ~= 'idle' and phase or nil)
end

-- When the open turn may be ended for its writer.
function turns.due_at(state)
  return math.min(state:number('deadline') or now_ms, state:number('cancel') or math.huge)
end

-- Whether the turn is suspended, or waits for a worker after that. Only a worker with its resume token may take it.
function turns.is_reserved(state)
  return state:get('suspension') ~= nil
end

local function wait_for_worker(state, offset, wait_ms)
  state:set('waiting_since', offset)
  state:set('deadline', now_ms + wait_ms)
end

-- A writer takes the turn or continues it, and must append or renew again within `lease_ms`.
function turns.keep_running(state, lease_ms)
  if turns.phase(state) == 'waiting' then
    move(state, 'claim')
    state:set('waiting_since', nil)
    state:set('suspension', nil)
  end
  state:set('deadline', now_ms + lease_ms)
end

-- The turn has lost its worker, and waits for another. `offset` is the session's tail.
function turns.retry(state, offset, wait_ms)
  move(state, 'retry')
  state:set('holder', nil)
  state:set('replies', nil)
  state:set('suspension', wait_ms)
  wait_for_worker(state, offset, wait_ms)
end

function turns.suspend(state, suspend_ms)
  move(state, 'suspend')
  state:set('retried', nil)
  state:set('holder', nil)
  state:set('replies', nil)
  state:set('suspension', suspend_ms)
  state:set('deadline', now_ms + suspend_ms)
  if state:get('cancel') then state:set('cancel', now_ms) end
end

-- A response that either side could have sent answers the client's open call, before the agent's request.
local function resolve(state, frame)
  if not frame.id or (frame.mark == MARK.END and frame.id == state:get('prompt')) then return end
  if state:list('calls'):get(frame.id) then
    frame.mark, frame.key = MARK.OTHER, frame.id
  elseif state:list('pending'):get(frame.id) then
    frame.mark, frame.key = MARK.ANSWER, frame.id
  end
end

local function start(state, frame, offset, rules)
  move(state, rules.queue_ms and 'prompt' or 'start')
  state:set('turn', offset)
  if rules.queue_ms then
    state:set('queue_ms', rules.queue_ms)
    wait_for_worker(state, offset, rules.queue_ms)
  end
  if frame.key then
    state:set('prompt', frame.key)
    state:list('calls'):remove(frame.key)
  end
end

local function finish(state, frame, offset)
  local pending, calls = state:list('pending'), state:list('calls')
  if pending.count > 0 then
    for id in pending:each() do pending:remove(id) end
  end
  if not turns.open(state) then
    frame.mark = MARK.OTHER
    return
  end
  if calls.count > 0 then
    for id, mark in calls:each() do
      if mark == MARK.PROMPT then calls:remove(id) end -- A prompt that came during this turn may be the next one's.
    end
  end
  move(state, 'end')
  state:set('ending', offset)
  frame.attempts = state:number('attempt')
  for number = 1, state:number('steps') or 0 do state:unset('s:' .. number) end
  state:unset_all(OF_ONE_TURN)
end

local function answer(state, offset, rules)
  if (state:get('holder') or rules.writer) ~= rules.writer then
    state:set('replies', (state:get('replies') or '') .. digits(offset) .. '\n')
  end
  if turns.phase(state) == 'suspended' and state:list('pending').count == 0 and not state:get('cancel') then
    move(state, 'answer')
    -- An approval must not be lost to a deploy, so the turn waits as long for a worker as it would for a person.
    wait_for_worker(state, offset, state:number('suspension'))
  end
end

local function open_call(state, frame)
  local calls = state:list('calls')
  calls:put(frame.key, frame.mark)
  if calls.count > LIMIT.CALLS then calls:remove((calls:each()())) end
end

-- Move the state past a frame, and give the frame its entry's mark and key. Returns whether it answered a request.
--
-- `rules` has the `writer` who appends, whether that `announces` its turns, the `cancel_ms` that a cancelled turn
-- may run on, and the `queue_ms` for which a prompt waits if it needs a worker.
function turns.fold(state, frame, offset, rules)
  resolve(state, frame)
  local mark, key, phase = frame.mark, frame.key, turns.phase(state)
  local starts = mark == MARK.PROMPT or mark == MARK.RUNNING
    or (mark == MARK.CONTENT and not rules.announces and not (frame.note and frame.note.is_child))
  if phase == 'idle' and starts then
    start(state, frame, offset, rules)
  elseif mark == MARK.END then
    finish(state, frame, offset)
  elseif mark == MARK.ASK then
    state:list('pending'):put(key, digits(offset))
  elseif mark == MARK.ANSWER and state:list('pending'):remove(key) then
    answer(state, offset, rules)
    return true
  elseif mark == MARK.CANCEL and phase ~= 'idle' and not state:get('cancel') then
    -- Only a running turn has a writer who can wind it down.
    state:set('cancel', phase == 'running' and now_ms + rules.cancel_ms or now_ms)
  elseif key and (mark == MARK.CLIENT or (mark == MARK.PROMPT and state:get('prompt'))) then
    open_call(state, frame)
  elseif key and mark == MARK.OTHER then
    state:list('calls'):remove(key)
  end
  return false
end

local function stop_waiting_for_person(timing, now)
  timing.waited, timing.asked = timing.waited + now - (timing.asked or now), nil
end

-- Time a turn, after a frame has been folded into it. Returns a `first_content` or a `turn_ended` event, or nil.
--
-- `spoke` is the offset of the turn's first content. `timing` has {turn, subject, first, asked, waited, usage} in
-- msgpack, with times in microseconds.
function turns.time(state, frame, turn)
  local mark, now, note = frame.mark, frame.offset, frame.note or NO_NOTE
  local is_first = mark == MARK.CONTENT and not note.is_echo and not state:get('spoke')
  if not (is_first or now == turn or mark == MARK.ASK or mark == MARK.ANSWER or mark == MARK.END) then return end
  local timing, event = state:record('timing'), nil
  timing = timing or {turn = turn, subject = now == turn and note.subject or nil, waited = 0}
  timing.usage = note.usage or timing.usage -- A suspension's usage stands if no worker gets to end the turn.
  if mark == MARK.END then
    stop_waiting_for_person(timing, now)
    state:set_record('timing', nil)
    state:set('spoke', nil)
    return {
      type = 'turn_ended', turn = turn, outcome = frame.key, subject = timing.subject, usage = timing.usage,
      duration_us = now - turn, first_content_us = timing.first, person_wait_us = timing.waited,
      attempts = frame.attempts,
    }
  elseif is_first then
    state:set('spoke', now)
    -- If the first content starts the turn, there is no wait to measure.
    timing.first = now > turn and (timing.asked or now) - turn - timing.waited or nil
    event = timing.first and {type = 'first_content', turn = turn, after_us = timing.first}
  elseif mark == MARK.ASK then
    timing.asked = timing.asked or now
  elseif state:list('pending').count == 0 then
    stop_waiting_for_person(timing, now)
  end
  state:set_record('timing', timing)
  return event
end

-- This usage stands if no worker gets to end the turn.
function turns.note_usage(state, usage)
  local timing = state:record('timing') or {turn = turns.open(state), waited = 0}
  timing.usage = usage
  state:set_record('timing', timing)
end

return turns
