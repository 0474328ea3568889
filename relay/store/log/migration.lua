-- Bring a session up to the storage format, and to the install's policy. install/policy.py states the policy's rule.
--
-- KEYS: log, state. ARGV: the request (see migration.py). Returns an `Upgrade`, which says what the session is then
-- like. With `dry_run` it changes nothing.

local common, turns = require('redis.common'), require('log.turns')
local now_ms = common.now_ms

local log, request = KEYS[1], cmsgpack.unpack(ARGV[1])
local state = require('log.state').open(KEYS[2], {'format', 'deleted', 'policy', 'retention', 'updated'})
local format, seen = state:number('format') or math.huge, state:number('policy') or 0
local upgrade = {is_needed = true, is_older = format < FORMAT, now_ms = now_ms}

local SLACK_MS = 1000 -- Redis counts an expiry from its own reading of the clock.

-- Format 1 had no phase. It had a signed `turn`, a flag `waiting`, and a holder called `suspension`.
local function migrate_turn()
  local turn, is_suspended = state:number('turn') or 0, state:get('holder') == 'suspension'
  turns.from_entry(state, turn)
  if turn > 0 and is_suspended and (state:get('pending') or state:get('cancel')) then
    state:set('phase', 'suspended')
  elseif turn > 0 and (is_suspended or state:get('waiting')) then
    state:set('phase', 'waiting')
    state:set('waiting_since', is_suspended and state:get('tail') or turn)
  end
  for _, name in ipairs({'waiting', 'resumed', unpack(is_suspended and {'holder', 'replies'} or {})}) do state:set(name, nil) end
  -- Version 0.1 ended turns, and closed sessions, without clearing what only version 0.2 knew of.
  if not is_suspended then state:set('suspension', nil) end
  if (state:number('spoke') or 0) < turn or turn <= 0 then state:set('spoke', nil) end
  if state:get('timing') and cmsgpack.unpack(state:get('timing')).turn ~= turn then state:set('timing', nil) end
  if state:get('closed') and state:get('queue') then
    for _, prompt in ipairs(cmsgpack.unpack(state:get('queue'))) do state:set('q:' .. prompt.id, nil) end
    state:set('queue', nil)
  end
  upgrade.needs_waking = turn > 0 or state:get('queue') ~= nil
end

-- Version 0.1 kept neither a session's time nor its title. The caller reads them from the log.
local function migrate_document()
  upgrade.lacks_document = not state:get('created')
  if upgrade.lacks_document then
    state:set('created', state:get('first') and math.floor(state:number('first') / 1000) or state:get('updated'))
    state:set('prompt_title', request.prompt_title)
  end
end

-- Returns the ms for which the keys are to be kept, or math.huge. Nil leaves them as they are.
local function apply_policy()
  local ttl, updated = redis.call('PTTL', state.key), state:number('updated') or now_ms
  local before = ttl >= 0 and ttl or math.huge
  -- An open turn counts as use until its deadline.
  local left, idle_ms = before, now_ms - math.max(updated, state:number('deadline') or 0)
  for _, revision in ipairs(request.revisions) do
    local kept = (revision.retentionMs or math.huge) - idle_ms
    if revision.version > seen and (revision.reachesIdle or kept > left or kept == math.huge) then
      left = kept
      state:set('retention', revision.retentionMs)
    end
  end
  if request.version > seen then state:set('policy', request.version) end
  upgrade.updated_ms, upgrade.expires_ms = updated, left < math.huge and now_ms + left or nil
  upgrade.is_shortened = left < before - SLACK_MS
  local archived = state:number('archived')
  upgrade.archived_first = archived and state:number('first')
  if (state:number('tail') or 0) > (archived or 0) then
    upgrade.unarchived_ms = math.floor((archived or state:number('first') or 0) / 1000)
  end
  return left ~= before and left or nil
end

if format > FORMAT or (format == FORMAT and (state:get('deleted') or state:get('loader') or seen >= request.version)) then
  return cmsgpack.pack({is_needed = false})
end
local commands, kept_ms = {}, nil
if state:get('deleted') then
  state:set('deleted', now_ms) -- Format 1 did not note the time.
  upgrade.is_deleted, kept_ms = true, request.archives and math.huge or LIMIT.TOMBSTONE_MS
else
  if upgrade.is_older then
    migrate_turn()
    migrate_document()
  end
  kept_ms = apply_policy()
end
state:set('format', FORMAT)
state:add_writes(commands)
for _, key in ipairs(kept_ms and {log, state.key} or {}) do
  commands[#commands + 1] = kept_ms == math.huge and {'PERSIST', key} or {'PEXPIRE', key, common.digits(math.max(1, kept_ms))}
end
if upgrade.is_shortened then commands[#commands + 1] = {'SPUBLISH', request.channel, ''} end
return not request.dry_run and common.run_all(commands) or cmsgpack.pack(upgrade)
