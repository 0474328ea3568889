-- What a session's state says of its archive, and every change to that.
--
-- KEYS: log, state. ARGV: the request (see catalog.py). Returns the `ArchiveState` as it is afterwards.

local common, entries, turns = require('redis.common'), require('log.entries'), require('log.turns')

local log, request = KEYS[1], cmsgpack.unpack(ARGV[1])
local state = require('log.state').open(KEYS[2], {'format', 'deleted', 'first', 'tail', 'archived', 'mover'})
local commands = {}

local function kind()
  if (state:number('format') or FORMAT) > FORMAT then return 'newer' end
  if state:get('deleted') then return 'deleted' end
  if state:get('format') then return 'scripted' end
  return redis.call('EXISTS', log) == 1 and 'bare' or 'missing'
end

-- A running turn stays in Redis, and so do open requests, which every view of a session shows.
local function limit()
  local _, pending = state:list('pending'):each()()
  return math.min((state:number('tail') or 0) + 1, turns.open(state) or math.huge, tonumber(pending) or math.huge)
end

-- A session that is being loaded cannot be locked, so no half of one reaches the bucket.
local function lock()
  if state:get('loader') then return false end
  local mover, till = string.match(state:get('mover') or '', '(%S+) (%d+)')
  if mover and mover ~= request.mover and tonumber(till) > common.now_ms then return false end
  state:set('mover', request.mover .. ' ' .. common.digits(common.now_ms + request.lock_ms))
  return true
end

local function is_locked()
  return string.match(state:get('mover') or '', '%S+') == request.mover
end

-- Each new reader is sent the last turn's ending, and must not need the bucket for that.
local function keep_ending(through)
  local ending = state:number('ending') or 0
  if ending > through or ending <= (state:number('archived') or 0) then return end
  local is_small = (require('log.sizes').of(state, ending) or 0) <= LIMIT.LARGE_BYTES
  local frame = is_small and entries.frame_at(log, ending)
  state:set('ended', frame and #frame <= LIMIT.LARGE_BYTES and common.digits(ending) .. ' ' .. frame or nil)
end

-- This comes last: while a Cluster slot moves, a script can go on only with the keys that are there.
local function drop_log()
  commands[#commands + 1] = {'UNLINK', log}
  for _, name in ipairs({'length', 'large', 'unsized', 'cuts', 'uncut', 'measured', 'lease'}) do state:set(name, nil) end
end

-- List the segments, and trim the entries that they hold. If an entry is still in the log, all entries before it are
-- unchanged. So the last uploaded entry shows whether a failover has changed what was uploaded.
local function commit()
  local through, id, length = request.through, entries.id_of(request.through), redis.call('XLEN', log)
  local is_tail = through == state:number('tail')
  if not (is_locked() and state:number('first') == request.first and through < limit()
    and redis.sha1hex(state:get('segments') or '') == request.replaces
    and (is_tail or entries.first(log, id, id)))
  then return false end
  keep_ending(through)
  state:set('segments', request.segments)
  state:set('archived', through)
  state:set('trimmed', nil)
  require('log.folded').drop_before(state, through + 1, commands) -- The bucket has them now.
  if is_tail and not entries.first(log, '(' .. id) then
    -- A trim by another program shows only as a difference from the stored length, which `drop_log` removes.
    local trims = require('log.folded').trims(state, length)
    state:set('trims', trims > 0 and trims or nil)
    drop_log()
  else
    local trim = {'XTRIM', log, 'MINID', entries.id_of(through + 1)}
    local denial = common.denial({trim, {'HSET', state.key, '', ''}, {'HDEL', state.key, ''}})
    if denial then return denial end
    state:set('length', (state:number('length') or length) - redis.call(unpack(trim)))
  end
  return true
end

-- Make the session what its manifest says, unless Redis has something newer.
local function restore(kind_found)
  local fields, tail = request.fields, state:number('tail') or 0
  local is_older = tail < fields.tail or (tail == fields.tail and (state:number('revised') or 0) < (fields.revised or 0))
  -- A backup may have the tombstone of an id that has been imported again since.
  local is_free = kind_found == 'missing' or (kind_found == 'deleted' and (fields.created or 0) > state:number('deleted'))
  if not is_free and not (kind_found == 'scripted' and (state:number('first') or fields.first) == fields.first
    and (is_older or state:number('tail') == request.spare))
  then return false end
  for _, name in ipairs(redis.call('HKEYS', state.key)) do state:unset(name) end
  for name, value in pairs(fields) do state:set(name, value) end
  state:set('format', FORMAT)
  commands[#commands + 1] = request.expires and {'PEXPIREAT', state.key, common.digits(request.expires)}
    or {'PERSIST', state.key}
  commands[#commands + 1] = {'SPUBLISH', request.channel, ''}
  drop_log()
  return true
end

local function rated()
  local found = {}
  for _, name in ipairs(redis.call('HKEYS', state.key)) do
    local turn = tonumber(string.match(name, '^v:(%d+)'))
    if turn then found[#found + 1] = {turn, state:get(name)} end
  end
  return found
end

local done = false
if request.op == 'restore' then
  done = restore(kind())
elseif kind() == 'scripted' then
  if request.op == 'lock' then done = lock() end
  if request.op == 'renew' then done = is_locked() and lock() end
  if request.op == 'commit' then done = commit() end
  if request.op == 'unlock' and is_locked() then state:set('mover', nil) end
elseif kind() == 'deleted' then
  -- A lock writes something, so that a WAIT after it covers the delete.
  if request.op == 'lock' then state:set('deleted', state:get('deleted')) end
  if request.op == 'unlock' and is_locked() then state:set('mover', nil) end
  if request.op == 'release' then
    state:set('mover', nil)
    commands[1] = {'PEXPIREAT', state.key, common.digits(state:number('deleted') + LIMIT.TOMBSTONE_MS)}
  end
end
if type(done) == 'table' then return done end
local writes = {}
state:add_writes(writes)
for _, command in ipairs(commands) do writes[#writes + 1] = command end

local found = {kind = kind(), done = done, now = common.now_ms, deleted = state:number('deleted')}
if found.kind == 'deleted' then
  found.agent = state:get('agent')
  found.is_being_moved = (tonumber(string.match(state:get('mover') or '', ' (%d+)')) or 0) > common.now_ms
end
found.is_older = (state:number('format') or FORMAT) < FORMAT
if found.kind == 'scripted' then
  for _, name in ipairs({'first', 'tail', 'updated', 'retention', 'policy', 'revised', 'ending', 'created', 'origin'}) do
    found[name] = state:number(name)
  end
  found.title_turn = state:number('title_turn')
  for _, name in ipairs({'agent', 'ended', 'title', 'agent_title', 'prompt_title', 'metadata', 'config', 'usage', 'forks'}) do
    found[name] = state:get(name)
  end
  found.listed, found.imported = state:get('segments'), state:get('imported')
  found.sub_agents = state:get('sub_agents')
  if state:get('ratings') and (request.op == 'get' or request.op == 'lock' or request.op == 'commit') then
    found.rated = rated()
  end
  found.closed, found.limit = state:get('closed') ~= nil, limit()
  found.has_open_turn = turns.open(state) ~= nil
  local expires = redis.call('PEXPIRETIME', state.key)
  found.expires = expires > 0 and expires or nil
  if request.op == 'restore' and done then found.expires = request.expires end
end
return common.run_all(writes) or cmsgpack.pack(found)
