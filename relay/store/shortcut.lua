-- A shortcut for nearly every append: more content for a running turn, with nothing else to decide.
--
-- It does just what append.lua would, for half of Redis's CPU, and leaves every other case to that.
-- tests/test_shortcut.py holds the two to the same result.

local request = cmsgpack.unpack(ARGV[1])
local writer, marks = request.writer, ARGV[2]

local LARGE_BYTES = 8192 -- a larger frame is noted in the state

if string.find(marks, '^u+$') and not (KEYS[3] or request.hole or request.full) then
  local format, turn, prompt, prev, length, retention, holder, number, cancel, waiting, replies = unpack(
    redis.call('HMGET', state_key, 'format', 'turn', 'prompt', 'tail', 'length', 'retention', 'holder',
      'w:' .. (writer or ''), 'cancel', 'waiting', 'replies'))
  local count, bytes = #marks, 0
  for i = 1, count do bytes = bytes + #ARGV[i + 2] + 40 end
  local running = tonumber(turn) or 0
  local in_order = not writer or (request.hold and tonumber(number) == request.number - 1)

  if tonumber(format) == FORMAT and running > 0 and running == (request.turn or running)
    and (holder or nil) == writer and in_order and not (cancel or waiting or replies)
    and bytes <= LARGE_BYTES and tonumber(retention) == request.retention_ms
    and redis.call('XLEN', log) == tonumber(length) and length + count <= request.max_frames
  then
    local lasts = writer and request.lease_ms or request.timeout_ms
    local tail, live = tonumber(prev), prev .. ' ' .. digits(lasts)
    number = writer and digits(request.number + count - 1)
    for i = 1, count do
      tail = math.max(now_us, tail + 1)
      local id, frame = entry_id(tail), ARGV[i + 2]
      if writer and i == count then
        redis.call('XADD', log, id, 'frame', frame, 'prev', prev, 'turn', turn, 'mark', 'u', 'by', writer .. ' ' .. number)
      else
        redis.call('XADD', log, id, 'frame', frame, 'prev', prev, 'turn', turn, 'mark', 'u')
      end
      prev = digits(tail)
      live = live .. '\n' .. prev .. ' ' .. turn .. ' u ' .. frame
    end
    local updated, deadline = digits(now), digits(now + lasts)
    length = digits(length + count)
    if writer then
      redis.call('HSET', state_key, 'tail', prev, 'length', length, 'updated', updated, 'deadline', deadline, 'w:' .. writer, number)
    else
      redis.call('HSET', state_key, 'tail', prev, 'length', length, 'updated', updated, 'deadline', deadline)
    end
    redis.call('PEXPIRE', state_key, retention)
    redis.call('PEXPIRE', log, retention)
    redis.call('SPUBLISH', request.channel, live)
    return cmsgpack.pack({offset = tail, turn = running, prompt = prompt or nil, updated = now})
  end
end
