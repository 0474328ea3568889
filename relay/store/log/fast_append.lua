-- The fast path for nearly every append: more content for a running turn, with nothing else to decide.
--
-- It does just what the rest of write.lua would, for a third of Redis's CPU, and returns nil in every other case.
-- A test holds the two to the same result. It loads no other module, since each is built anew in every call.

-- The frames are ARGV[5] and those after it.
return function(log, state_key, request, context, marks)
  local writer = request.writer
  if request.type ~= 'append' or (writer and writer.hole) or context.is_redis_full or context.staged_sizes
    or not string.find(marks, '^' .. MARK.CONTENT .. '+$')
  then return end
  local call, may, format, tonumber, frames = redis.call, redis.acl_check_cmd, string.format, tonumber, ARGV
  local id, count, bytes = writer and writer.id, #marks, 0
  for i = 5, #frames do bytes = bytes + #frames[i] + LIMIT.ENTRY_BYTES end
  if bytes > LIMIT.LARGE_BYTES then return end

  local writer_field = 'w:' .. (id or '')
  local stored, phase, turn, prompt, prev, length, retention, policy, holder, number, cancel, replies, measured, uncut,
    spoke, pool, worker, sub_agents, pause = unpack(call('HMGET', state_key, 'format', 'phase', 'turn', 'prompt', 'tail', 'length',
      'retention', 'policy', 'holder', writer_field, 'cancel', 'replies', 'measured', 'uncut', 'spoke', 'agent', 'worker',
      'sub_agents_version', 'pause'))
  local running, retention_ms = tonumber(turn), tonumber(retention)
  length = tonumber(length)
  if not (stored == 'FORMAT' and phase == 'running' and running == (request.turn or running)
    and (holder or nil) == id and not (cancel or replies or pause) and spoke and (sub_agents or nil) == request.sub_agents_seen
    and (not request.worker or (request.worker.digest == worker and request.worker.pool == pool))
    and (not writer or (writer.lease > 0 and tonumber(number) == writer.number - 1))
    and retention_ms == context.retention_ms and tonumber(policy) == context.policy
    and measured == prev and uncut + bytes < LIMIT.PAGE_BYTES
    and call('XLEN', log) == length and length + count <= (context.max_frames or LIMIT.FRAMES)
    and may('XADD', log, '*', 'frame', '') and may('HSET', state_key, 'tail', '')
    and (not retention or may('PEXPIRE', log, '1')) and may('SPUBLISH', context.channel, ''))
  then return end

  local time, lease_ms = call('TIME'), writer and math.ceil(writer.lease * 1000) or context.timeout_ms
  local now_us = time[1] * 1000000 + time[2]
  local tail, live, now = tonumber(prev), format('%s %d', prev, lease_ms), (now_us - now_us % 1000) / 1000
  number = writer and format('%d', writer.number + count - 1)
  for i = 5, #frames do
    tail = tail < now_us and now_us or tail + 1
    local entry_id, frame = format('%d-%d', (tail - tail % 1000) / 1000, tail % 1000), frames[i]
    if writer and i == #frames then
      call('XADD', log, entry_id, 'frame', frame, 'prev', prev, 'turn', turn, 'mark', MARK.CONTENT, 'by', id .. ' ' .. number)
    else
      call('XADD', log, entry_id, 'frame', frame, 'prev', prev, 'turn', turn, 'mark', MARK.CONTENT)
    end
    prev = format('%d', tail)
    live = live .. '\n' .. prev .. ' ' .. turn .. ' ' .. MARK.CONTENT .. ' ' .. frame
  end
  local fields = {
    'tail', prev, 'measured', prev, 'uncut', format('%d', uncut + bytes), 'length', format('%d', length + count),
    'updated', format('%d', now), 'deadline', format('%d', now + lease_ms), writer_field, number,
  }
  call('HSET', state_key, unpack(fields, 1, writer and 14 or 12))
  if retention then
    call('PEXPIRE', state_key, retention)
    call('PEXPIRE', log, retention)
  end
  call('SPUBLISH', context.channel, live)
  return cmsgpack.pack({
    offset = tail, turn = running, prompt = prompt or nil, updated_ms = now, retention_ms = retention_ms,
    added = count, pool = pool or nil,
  })
end
