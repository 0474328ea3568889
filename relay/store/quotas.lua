-- The counts behind quotas.py. Each function is a script of its own, on one key.

local common, key = require('redis.common'), KEYS[1]

local quotas = {}

-- Count one use. ARGV: for how many seconds it is remembered. Returns 1 for the first use, and else 0.
function quotas.use_once()
  local denial = common.denial({{'INCR', key}, {'EXPIRE', key, '1'}})
  if denial then return denial end
  local uses = redis.call('INCR', key)
  redis.call('EXPIRE', key, ARGV[1], 'NX')
  return uses == 1 and 1 or 0
end

-- Give a prompt a slot, if its subject has turns in fewer sessions than it may. Returns 1 or 0.
-- The key has the subject's prompts, each as `SESSION PROMPT`. ARGV: the request.
function quotas.take_slot()
  local request = cmsgpack.unpack(ARGV[1])
  local sessions, count, commands, has_ended = {}, 0, {}, {}
  for _, member in ipairs(request.ended) do
    has_ended[member], commands[#commands + 1] = true, {'ZREM', key, member}
  end
  for _, member in ipairs(redis.call('ZRANGE', key, 0, -1)) do
    local session = string.match(member, '^[^ ]+')
    if not (has_ended[member] or sessions[session]) then sessions[session], count = true, count + 1 end
  end
  local has_room = sessions[request.session] or count < request.most
  if has_room then
    commands[#commands + 1] = {'ZADD', key, request.held_until, request.member}
    commands[#commands + 1] = {'EXPIRE', key, 86400}
  end
  return common.run_all(commands) or (has_room and 1 or 0)
end

return quotas
