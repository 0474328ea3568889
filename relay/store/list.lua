-- One step of listing sessions, last updated first.
--
-- KEYS: sessions by time, sessions by name. ARGV: the request (see index.py).
-- Returns whether the list is at its end, the last (time, session) looked at, and the sessions found.

local by_time, by_name = KEYS[1], KEYS[2]
local request = cmsgpack.unpack(ARGV[1])
local ids, prefixes, limit = request.ids, request.prefixes, request.limit

-- Both plans are bounded, so that a step holds Redis for some milliseconds only.
local MOST_BY_NAME, MOST_BY_TIME, CHUNK = 8000, 50000, 2000

local function range_of(prefix)
  return '[' .. prefix, '(' .. prefix .. '\255'
end

local matching = #ids
for _, prefix in ipairs(prefixes) do matching = matching + redis.call('ZLEXCOUNT', by_name, range_of(prefix)) end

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

local function answer(last_rank)
  if last_rank + 1 >= stop then return {found} end
  return {found, redis.call('ZRANGE', by_time, last_rank, last_rank, 'REV', 'WITHSCORES')}
end

-- Few sessions match: find the rank of each.
if matching <= MOST_BY_NAME then
  local names, ranks = {}, {}
  local function consider(name)
    local at = redis.call('ZREVRANK', by_time, name)
    if at and at >= rank and at < stop and not names[at] then names[at], ranks[#ranks + 1] = name, at end
  end
  for _, id in ipairs(ids) do consider(id) end
  for _, prefix in ipairs(prefixes) do
    local from, to = range_of(prefix)
    for _, name in ipairs(redis.call('ZRANGE', by_name, from, to, 'BYLEX')) do consider(name) end
  end
  table.sort(ranks)
  for i = 1, math.min(limit, #ranks) do found[i] = names[ranks[i]] end
  return answer(#ranks > limit and ranks[limit] or stop)
end

-- Many match: walk back in time until the page is full.
local wanted, lengths = {}, {}
for _, id in ipairs(ids) do wanted[id] = 'id' end
for _, prefix in ipairs(prefixes) do wanted[prefix], lengths[#lengths + 1] = 'prefix', #prefix end
local last, size, sub = math.min(stop, rank + MOST_BY_TIME) - 1, limit, string.sub
while rank <= last do
  local names = redis.call('ZRANGE', by_time, rank, math.min(rank + size - 1, last), 'REV')
  for i = 1, #names do
    local name = names[i]
    local hit = wanted[name]
    for j = 1, #lengths do hit = hit or wanted[sub(name, 1, lengths[j])] == 'prefix' end
    if hit then
      found[#found + 1] = name
      if #found == limit then return answer(rank + i - 1) end
    end
  end
  rank, size = rank + #names, CHUNK
end
return answer(last)
