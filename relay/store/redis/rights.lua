-- Redis does not undo a script that fails halfway. So a script asks for its rights before its first write.

local rights = {}

-- An error reply that names the first of these commands that the user may not run, if there is one.
function rights.denial(commands)
  local asked = {}
  for _, command in ipairs(commands) do
    if command[1] ~= asked[1] or command[2] ~= asked[2] then
      asked = command
      local words = {unpack(command, 1, math.min(#command, 5))}
      if command[1] == 'XADD' then words[5] = '' end -- asking would copy the frame
      if not redis.acl_check_cmd(unpack(words)) then
        local kind = command[1] == 'SPUBLISH' and 'channel' or 'key'
        return redis.error_reply(string.format(
          'NORIGHT %s on %s: it needs the command (+%s) and the %s', command[1], command[2], string.lower(command[1]), kind))
      end
    end
  end
end

-- Run all of these commands, or none and return the denial.
function rights.run_all(commands)
  local denial = rights.denial(commands)
  if denial then return denial end
  for _, command in ipairs(commands) do redis.call(unpack(command)) end
end

return rights
