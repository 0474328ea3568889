-- The fast path for nearly every append: more content for a running turn, with nothing else to decide.
--
-- It does just what write.lua would, for a third of Redis's CPU. A test holds the two to the same result. It loads no
-- module, since each is built anew in every call.
--
-- KEYS: the log and the state. ARGV: the request (see fast_append.py), and then the frames.
-- Returns the last offset, the turn, its prompt's id, the time and the pool. In any other case it writes nothing and
-- returns nil, and the caller gives the append to write.lua.

local call, may, format, tonumber = redis.call, redis.acl_check_cmd, string.format, tonumber
local log, state_key, count = KEYS[1], KEYS[2], #ARGV - 1
local channel, bytes, lease_ms, only_turn, id, first_number, worker_digest, worker_pool, sub_agents_seen, policy_version,
  retention_ms, max_frames = unpack(cmsgpack.unpack(ARGV[1]), 1, 12)

local writer_field = 'w:' .. (id or '')
local stored, phase, turn, prompt, prev, length, retention, policy, holder, number, cancel, replies, measured, uncut,
  spoke, pool, worker, sub_agents, pause = unpack(call('HMGET', state_key, 'format', 'phase', 'turn', 'prompt', 'tail',
    'length', 'retention', 'policy', 'holder', writer_field, 'cancel', 'replies', 'measured', 'uncut', 'spoke', 'agent',
    'worker', 'sub_agents_version', 'pause'))
local running = tonumber(turn)
length = tonumber(length)
if not (stored == 'FORMAT' and phase == 'running' and running == (only_turn or running)
  and (holder or nil) == id and not (cancel or replies or pause) and spoke and (sub_agents or nil) == sub_agents_seen
  and (not worker_digest or (worker_digest == worker and worker_pool == pool))
  and (not id or tonumber(number) == first_number - 1)
  and tonumber(retention) == retention_ms and tonumber(policy) == policy_version
  and measured == prev and uncut + bytes < LIMIT.PAGE_BYTES
  and call('XLEN', log) == length and length + count <= (max_frames or LIMIT.FRAMES)
  and may('XADD', log, '*', 'frame', '') and may('HSET', state_key, 'tail', '')
  and (not retention or may('PEXPIRE', log, '1')) and may('SPUBLISH', channel, ''))
then return end

local time = call('TIME')
local now_us = time[1] * 1000000 + time[2]
local tail, live, now = tonumber(prev), format('%s %d', prev, lease_ms), (now_us - now_us % 1000) / 1000
number = id and format('%d', first_number + count - 1)
for i = 2, #ARGV do
  tail = tail < now_us and now_us or tail + 1
  local entry_id, frame = format('%d-%d', (tail - tail % 1000) / 1000, tail % 1000), ARGV[i]
  if id and i == #ARGV then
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
call('HSET', state_key, unpack(fields, 1, id and 14 or 12))
if retention then
  call('PEXPIRE', state_key, retention)
  call('PEXPIRE', log, retention)
end
call('SPUBLISH', channel, live)
return {tail, running, prompt or '', now, pool or ''}
