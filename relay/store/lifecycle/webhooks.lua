-- The queue of webhooks. webhooks.py explains it.
--
-- KEYS: see `_KEYS` there. ARGV: the request.

local common, entries, jobs = require('redis.common'), require('log.entries'), require('jobs')
local now_ms, digits = common.now_ms, common.digits

local queue, taken, state, lifecycle, consumers = unpack(KEYS)
local request = cmsgpack.unpack(ARGV[1])

local function age_ms(id)
  return math.max(0, now_ms - tonumber(string.match(id, '%d+')))
end

local operations = {}

-- Each change is {its offset in the lifecycle stream, the bodies of its webhooks}. One that comes again is skipped.
function operations.add()
  local added = tonumber(redis.call('HGET', state, 'added')) or 0
  for _, change in ipairs(request.changes) do
    if change[1] > added then
      added = change[1]
      local id = digits(math.floor(added / 1000)) .. '-*'
      for _, body in ipairs(change[2]) do redis.call('XADD', queue, id, 'body', body) end
    end
  end
  redis.call('HSET', state, 'added', digits(added))
end

-- Returns how many of them were still there.
function operations.remove()
  if #request.ids == 0 then return 0 end
  redis.call('ZREM', taken, unpack(request.ids))
  return redis.call('XDEL', queue, unpack(request.ids))
end

-- Removes those that are delivered, puts off those that have failed, and leases more. Returns {ID, body, age in ms,
-- the end of the lease, whether it has been taken before} for each of those.
function operations.exchange()
  operations.remove()
  for _, failed in ipairs(request.failed) do
    local id, lease_end_ms, again_ms = unpack(failed)
    if tonumber(redis.call('ZSCORE', taken, id)) == lease_end_ms then redis.call('ZADD', taken, now_ms + again_ms, id) end
  end
  local found, lease_end_ms = {}, now_ms + request.lease_ms
  for _, id in ipairs(request.most_retries > 0 and jobs.take(taken, request.most_retries, request.lease_ms) or {}) do
    local entry = entries.first(queue, id, id)
    if entry then found[#found + 1] = {id, entry[2][2], age_ms(id), lease_end_ms, 1} else redis.call('ZREM', taken, id) end
  end
  if #found >= request.most then return found end
  local cursor = redis.call('HGET', state, 'cursor') or '0-0'
  local new = redis.call('XRANGE', queue, '(' .. cursor, '+', 'COUNT', request.most - #found)
  for _, entry in ipairs(new) do
    redis.call('ZADD', taken, lease_end_ms, entry[1])
    found[#found + 1] = {entry[1], entry[2][2], age_ms(entry[1]), lease_end_ms, 0}
  end
  if #new > 0 then redis.call('HSET', state, 'cursor', new[#new][1]) end
  return found
end

-- Webhooks are on while the lifecycle stream has a position for them. Returns whether they are, and whether this call
-- has turned them off.
local function switch()
  local is_on = redis.call('HEXISTS', consumers, request.consumer) == 1
  if request.is_sender then
    local before = not is_on and entries.last(lifecycle, digits(now_ms - request.started_ago_ms))
    if not is_on then redis.call('HSET', consumers, request.consumer, before and before[1] or '0-0') end
    redis.call('HDEL', state, 'unserved')
    return true, false
  end
  if not is_on then return false, false end
  local unserved_ms = tonumber(redis.call('HGET', state, 'unserved'))
  if not unserved_ms then redis.call('HSET', state, 'unserved', digits(now_ms)) end
  if now_ms < (unserved_ms or now_ms) + request.off_after_ms then return true, false end
  redis.call('HDEL', consumers, request.consumer)
  return false, true
end

-- Returns the number of webhooks, the oldest one's age in ms, whether this call has turned webhooks off, and a cause
-- with some entries that are to be given up for it.
function operations.survey()
  local is_on, has_turned_off = switch()
  local oldest, cause, count, last = entries.first(queue), '', 0, '+'
  local length, oldest_ms = redis.call('XLEN', queue), oldest and age_ms(oldest[1]) or 0
  if not (is_on or oldest) then
    if redis.call('EXISTS', state) == 1 then redis.call('UNLINK', queue, taken, state) end
  elseif not is_on then
    cause, count = 'turned_off', request.page
  elseif oldest_ms >= request.kept_ms then
    cause, count, last = 'expired', request.page, digits(now_ms - request.kept_ms)
  elseif length > (request.most or length) then
    cause, count = 'overflow', math.min(request.page, length - request.most)
  end
  local to_give_up = count > 0 and redis.call('XRANGE', queue, '-', last, 'COUNT', count) or {}
  return {length, oldest_ms, has_turned_off and 1 or 0, cause, to_give_up}
end

return operations[request.op]()
