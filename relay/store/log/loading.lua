-- Writing a whole session whose offsets are given, a page at a time: a copy, or an import from an export.
--
-- Until the last page, the state has the field `loader`, and no `tail`. Readers take such a session for missing,
-- and writers are refused. If the loader goes silent, another may start afresh, and soon the keys expire.

local common, entries, sizes = require('redis.common'), require('log.entries'), require('log.sizes')
local now_ms, digits = common.now_ms, common.digits

local LEASE_MS, KEPT_MS = 3000, 60000

local function renew(state, request)
  state:set('loader', request.loader)
  state:set('loader_until', now_ms + LEASE_MS)
end

local function begin(log, state, request, commands)
  local deleted = state:number('deleted')
  if state:get('loader') then
    if now_ms < state:number('loader_until') then return 'loading' end
  elseif deleted then
    -- A tombstone gets its expiry once the bucket has nothing more of the session.
    if not request.undeletes or redis.call('PTTL', state.key) < 0 then return 'deleted' end
  elseif redis.call('EXISTS', log, state.key) > 0 then
    return 'exists'
  end
  for _, name in ipairs(redis.call('HKEYS', state.key)) do
    if string.sub(name, 1, 2) ~= 'e:' then state:unset(name) end
  end
  commands[#commands + 1] = {'UNLINK', log}
  state:set('format', FORMAT)
  -- By this time, and not by its old offsets, a restore knows that an earlier delete of the id is not about it.
  state:set('created', math.max(now_ms, (deleted or 0) + 1))
end

local function add_entries(log, state, request, frames, commands)
  local prev = request.after or 0
  if prev ~= (state:number('loaded') or prev) then return 'load_lost' end
  for i, frame in ipairs(frames) do
    frame.offset = request.offsets[i]
    commands[#commands + 1] = {
      'XADD', log, entries.id_of(frame.offset),
      'frame', frame.data, 'prev', digits(prev), 'turn', digits(request.turns[i]), 'mark', frame.mark,
      frame.key and 'key', frame.key,
    }
    prev = frame.offset
  end
  sizes.note(state, request.after or 0, frames)
  state:set('loaded', prev)
  state:set('length', (state:number('length') or 0) + #frames)
end

local function finish(state, context, result)
  state:set('tail', state:get('loaded'))
  for _, name in ipairs({'loader', 'loader_until', 'loaded'}) do state:set(name, nil) end
  state:set('updated', math.min(state:number('updated') or now_ms, now_ms))
  state:set('retention', context.retention_ms)
  state:set('policy', context.policy)
  result.created, result.pool, result.offset = true, state:get('agent'), state:number('tail')
  result.updated_ms, result.retention_ms = state:number('updated'), context.retention_ms
  -- What has long been idle, or is long, need not wait in Redis for --archive-after.
  local most = math.min(context.max_frames or math.huge, LIMIT.FRAMES)
  result.is_crowded = context.archives and (result.updated_ms < now_ms or 2 * (state:number('length') or 0) > most)
  local events = {{type = 'session_created'}, unpack(context.actions or {})}
  return cmsgpack.pack({time_ms = now_ms, events = events, pool = result.pool})
end

-- Returns a refusal's code, or else nil, the commands, the result and the record for the outbox's `field`.
return function(log, state, request, context, frames, field)
  local commands, result, record = {}, {offset = 0}, nil
  if request.finishes and not field then return 'unguarded' end
  if request.step == 'begin' then
    local refusal = begin(log, state, request, commands)
    if refusal then return refusal end
  elseif state:get('loader') ~= request.loader then
    return state:get('deleted') and 'deleted' or 'load_lost'
  elseif request.step == 'abandon' then
    return nil, {{'UNLINK', log, state.key}}, result
  end
  local refusal = #frames > 0 and add_entries(log, state, request, frames, commands)
  if refusal then return refusal end
  if not context.archives and (state:number('length') or 0) > (context.max_frames or math.huge) then
    return 'too_many_frames'
  end
  for name, value in pairs(request.fields or {}) do state:set(name, value) end
  renew(state, request)
  result.created_ms = state:number('created')
  if request.finishes then
    record = finish(state, context, result)
    state:set(field, record)
  end
  state:add_writes(commands)
  local kept_ms = not request.finishes and KEPT_MS or context.retention_ms
  for _, key in ipairs({state.key, log}) do
    commands[#commands + 1] = kept_ms and {'PEXPIRE', key, digits(kept_ms)} or {'PERSIST', key}
  end
  if request.finishes then commands[#commands + 1] = {'SPUBLISH', context.channel, ''} end
  return nil, commands, result, record
end
