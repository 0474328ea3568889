-- The sessions that have something for the archive.
--
-- KEYS: the marker, the archive's jobs, the unmoved sessions by their last change, the same by their oldest change
-- that the bucket lacks, and all sessions by their last append. ARGV: the request (see backlog.py).

local marker, queue, unmoved, unarchived, by_time = unpack(KEYS)
local request, now_ms, jobs = cmsgpack.unpack(ARGV[1]), require('redis.common').now_ms, require('jobs')

local ADDED_AT_ONCE = 1000
local LEAST_IDLE_MS = 1000 -- Without this limit, a running turn, which cannot move, would be checked endlessly.

-- Writers add a session only once there is a marker. This adds the older sessions, a batch at a time.
local function add_earlier_sessions()
  local from = redis.call('HGET', marker, 'filed') or '0'
  if from == 'all' then return end
  local found = redis.call('ZRANGE', by_time, from, '+inf', 'BYSCORE', 'LIMIT', 0, ADDED_AT_ONCE, 'WITHSCORES')
  for i = 1, #found, 2 do
    redis.call('ZADD', unmoved, 'GT', found[i + 1], found[i])
    redis.call('ZADD', unarchived, 0, found[i])
  end
  local last = found[2 * ADDED_AT_ONCE]
  redis.call('HSET', marker, 'filed', last == from and '(' .. last or last or 'all')
end

local operations = {}

function operations.promote()
  local due, late_ms = jobs.backlog(queue, now_ms)
  local idle, idle_late_ms = jobs.backlog(unmoved, now_ms - request.idle_ms)
  if request.most > 0 and request.install == redis.call('HGET', marker, 'install') then
    add_earlier_sessions()
    local idle_since = now_ms - math.min(request.idle_ms, request.is_low_on_memory and LEAST_IDLE_MS or math.huge)
    local room = math.max(0, request.most - due)
    for _, session in ipairs(redis.call('ZRANGE', unmoved, '-inf', idle_since, 'BYSCORE', 'LIMIT', 0, room)) do
      jobs.schedule_by(queue, 'move ' .. session, now_ms)
      redis.call('ZREM', unmoved, session)
    end
  end
  return {due + idle, math.max(late_ms, idle_late_ms)}
end

function operations.add()
  redis.call('ZADD', unmoved, 'NX', now_ms, request.session)
  redis.call('ZADD', unarchived, 'NX', now_ms, request.session)
end

-- A session that was added again during its move may have changed since the move began.
function operations.moved()
  local since = request.left_ms or (redis.call('ZSCORE', unmoved, request.session) and request.at_ms)
  if since then return redis.call('ZADD', unarchived, since, request.session) end
  redis.call('ZREM', unarchived, request.session)
end

function operations.oldest()
  if redis.call('HGET', marker, 'filed') ~= 'all' then return 0 end
  return tonumber(redis.call('ZRANGE', unarchived, 0, 0, 'WITHSCORES')[2]) or now_ms
end

return operations[request.op]()
