-- Note that a worker is alive, and give it its notices and as many entries of its pool's queue as it has room for.
--
-- KEYS: queue, workers, draining workers, the worker's notices. ARGV: the request (see work_queue.py).
-- Returns Redis's time in ms, the notices with their times, and the entries.
-- Two workers may come to hold one entry. That is harmless, since only one gets the turn's lease.

local queue, workers, draining, notices_key = unpack(KEYS)
local request = cmsgpack.unpack(ARGV[1])
local me, GROUP = request.worker, 'workers'
local SCAN = 1000
local DRAINING_MS = 600000 -- This is longer than any poll stays open.
local UNTOUCHED_MS = 1000 -- A worker with room acts on an entry at once.

local now = require('redis.common').now_ms

local denial = require('redis.common').denial({
  {'ZADD', workers, '0', ''}, {'ZREM', workers, ''}, {'PEXPIRE', workers, '1'}, {'SPUBLISH', request.channel, ''},
})
if denial then return denial end

if redis.call('EXISTS', queue) == 0 or #redis.call('XINFO', 'GROUPS', queue) == 0 then
  redis.call('XGROUP', 'CREATE', queue, GROUP, 0, 'MKSTREAM')
end
if request.claimed and #request.claimed > 0 then
  redis.call('XACK', queue, GROUP, unpack(request.claimed))
  redis.call('XDEL', queue, unpack(request.claimed))
end

local function is_alive(worker)
  return (tonumber(redis.call('ZSCORE', workers, worker)) or 0) > now
end

if request.alive_ms == 0 then
  -- The prompts that wait for a worker which leaves can now go to others.
  if is_alive(me) then redis.call('SPUBLISH', request.channel, '*') end
  redis.call('ZREMRANGEBYSCORE', draining, '-inf', now)
  redis.call('ZADD', draining, now + DRAINING_MS, me)
  redis.call('PEXPIRE', draining, DRAINING_MS)
end
-- A poll that a worker sent before its drain can arrive after it, or stay open on another replica.
local function is_draining(worker)
  return redis.call('ZSCORE', draining, worker) ~= false
end
redis.call('ZADD', workers, is_draining(me) and now or now + request.alive_ms, me)
for _, other in ipairs(request.also_alive or {}) do
  if not is_draining(other) then redis.call('ZADD', workers, now + request.alive_ms, other) end
end
redis.call('PEXPIRE', queue, request.kept_ms)
redis.call('PEXPIRE', workers, request.kept_ms)

-- Deleting a consumer would lose its entries, so a dead worker's consumer stays until others have taken them.
for _, gone in ipairs(redis.call('ZRANGE', workers, '-inf', now, 'BYSCORE', 'LIMIT', 0, SCAN)) do
  if #redis.call('XPENDING', queue, GROUP, '-', '+', 1, gone) == 0 then
    redis.call('XGROUP', 'DELCONSUMER', queue, GROUP, gone)
    redis.call('ZREM', workers, gone)
  end
end
local notices = request.cursor and redis.call('ZRANGE', notices_key, '(' .. request.cursor, '+inf', 'BYSCORE', 'WITHSCORES') or {}
local taken, room = {}, is_draining(me) and 0 or request.room or 0
if room == 0 then return {now, notices, taken} end

-- The worker that an entry must still wait for, if any: the one that has the session's context.
local function home_of(entry)
  local fields = require('log.entries').fields_of(entry[2])
  local waited = now - tonumber(string.match(entry[1], '%d+'))
  -- A stateless worker has only a warm cache to offer, which is not worth a wait for a free slot.
  local stay_ms = math.min(tonumber(fields.stay_ms) or 0, request.is_stateless and UNTOUCHED_MS or math.huge)
  return waited < stay_ms and fields.home and is_alive(fields.home) and fields.home
end

local skip = {}
for _, id in ipairs(request.skip) do skip[id] = true end

for _, pending in ipairs(redis.call('XPENDING', queue, GROUP, '-', '+', SCAN)) do
  local id, holder, idle_ms = unpack(pending)
  if #taken < room and not skip[id] then
    local entry = redis.call('XRANGE', queue, id, id)[1]
    if not entry then
      redis.call('XACK', queue, GROUP, id)
    elseif holder == me then
      taken[#taken + 1] = entry
    elseif (home_of(entry) or me) == me and (idle_ms > UNTOUCHED_MS or not is_alive(holder)) then
      redis.call('XCLAIM', queue, GROUP, me, 0, id, 'JUSTID')
      taken[#taken + 1] = entry
    end
  end
end

for _ = 1, SCAN do
  local read = #taken < room and redis.call('XREADGROUP', 'GROUP', GROUP, me, 'COUNT', 1, 'STREAMS', queue, '>')
  if not read then break end
  local entry = read[1][2][1]
  local home = home_of(entry) or me
  if home == me then
    taken[#taken + 1] = entry
  else
    redis.call('XCLAIM', queue, GROUP, home, 0, entry[1], 'JUSTID')
    redis.call('SPUBLISH', request.channel, home)
  end
end
return {now, notices, taken}
