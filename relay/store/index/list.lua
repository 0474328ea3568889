-- One step of listing sessions, last updated first.
--
-- KEYS: sessions by time, sessions by name. ARGV: the request (see session_index.py).
-- Returns the sessions found, their times and, unless the list is at its end, the last session looked at and its time.

local PERIODS, label = require('index.sessions').PERIODS, require('index.sessions').label

local by_time, by_name = KEYS[1], KEYS[2]
local request = cmsgpack.unpack(ARGV[1])
local ids, prefixes, limit = request.ids, request.prefixes, request.limit

-- A step is bounded, so that it holds Redis for some milliseconds only.
local FEW, STRIDES = 1000, 50

-- The rank of the first session after the cursor. Sessions of one millisecond are in reverse name order.
local rank = 0
if request.time then
  rank = redis.call('ZCOUNT', by_time, '(' .. string.format('%d', request.time), '+inf')
  local low, high = rank, rank + redis.call('ZCOUNT', by_time, request.time, request.time)
  while low < high do
    local middle = math.floor((low + high) / 2)
    local name = redis.call('ZRANGE', by_time, middle, middle, 'REV')[1]
    -- Lua's < on strings goes by the locale, so Redis is asked how they sort.
    local before = redis.call('ZLEXCOUNT', by_name, '[' .. request.name, '[' .. name) > 0
    if before then low = middle + 1 else high = middle end
  end
  rank = low
end
local stop = redis.call('ZCOUNT', by_time, '(' .. string.format('%d', request.updated_after), '+inf')
local found = {}

local function ranges(under)
  local all = {}
  for _, id in ipairs(ids) do all[#all + 1] = {'[' .. under .. id, '[' .. under .. id} end
  for _, prefix in ipairs(prefixes) do all[#all + 1] = {'[' .. under .. prefix, '(' .. under .. prefix .. '\255'} end
  return all
end

-- The longest period around `time` in which few sessions match: its label and its start.
local function sparse_period(time)
  for _, length in ipairs(PERIODS) do
    local under, matching = label(time, length), 0
    for _, range in ipairs(ranges(under)) do
      matching = matching + redis.call('ZLEXCOUNT', by_name, range[1], range[2])
    end
    if matching <= FEW then return under, time - time % length end
  end
end

-- Both searches return the matches from `rank` up to `till`, keyed by rank.
local function search_by_name(under, till)
  local matches = {}
  for _, range in ipairs(ranges(under)) do
    for _, filed in ipairs(redis.call('ZRANGE', by_name, range[1], range[2], 'BYLEX')) do
      local name = string.sub(filed, #under + 1)
      local at = redis.call('ZREVRANK', by_time, name)
      if at and at >= rank and at < till then matches[at] = name end
    end
  end
  return matches
end

local function search_by_time(till)
  local matches = {}
  for i, name in ipairs(redis.call('ZRANGE', by_time, rank, till - 1, 'REV')) do
    local hit = false
    for j = 1, #ids do hit = hit or name == ids[j] end
    for j = 1, #prefixes do hit = hit or string.sub(name, 1, #prefixes[j]) == prefixes[j] end
    if hit then matches[rank + i - 1] = name end
  end
  return matches
end

local function at_rank(at)
  return redis.call('ZRANGE', by_time, at, at, 'REV', 'WITHSCORES')
end

for _ = 1, STRIDES do
  if rank >= stop or #found == limit then break end
  local under, start = sparse_period(tonumber(at_rank(rank)[2]))
  local till = math.min(stop, under and redis.call('ZCOUNT', by_time, start, '+inf') or rank + FEW)
  local matches, ranks = under and search_by_name(under, till) or search_by_time(till), {}
  for at in pairs(matches) do ranks[#ranks + 1] = at end
  table.sort(ranks)
  local room = limit - #found
  for i = 1, math.min(room, #ranks) do found[#found + 1] = matches[ranks[i]] end
  rank = #ranks > room and ranks[room] + 1 or till
end
local times = {}
for i, name in ipairs(found) do times[i] = redis.call('ZSCORE', by_time, name) end
return rank < stop and {found, times, at_rank(rank - 1)} or {found, times}
