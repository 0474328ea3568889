-- A session's state hash, changed in memory until `add_writes` says how to store it.
-- docs/reference/storage.md describes the fields.

local digits = require('redis.common').digits

local MOST_WORDS = 2000 -- Lua cannot unpack a command of more than about 8,000.

local State, List = {}, {}
State.__index, List.__index = State, List

-- The fields in `names` are read now, and any other when it is first asked for.
function State.open(key, names)
  local values, found = {}, redis.call('HMGET', key, unpack(names))
  for i = 1, #names do values[names[i]] = found[i] end
  return setmetatable({key = key, values = values, numbers = {}, changed = {}, lists = {}, records = {}}, State)
end

function State:get(name)
  local value = self.values[name]
  if value == nil then
    value = redis.call('HGET', self.key, name)
    self.values[name] = value
  end
  return value or nil
end

function State:number(name)
  local number = self.numbers[name]
  if number == nil then
    number = tonumber(self:get(name)) or false
    self.numbers[name] = number
  end
  return number or nil
end

function State:set(name, value)
  if value == nil and self:get(name) == nil then return end
  if value and type(value) == 'number' then value = digits(value) end
  self.values[name], self.numbers[name], self.changed[name] = value or false, nil, true
end

-- Remove a field without reading it, which would copy it.
function State:unset(name)
  self.values[name], self.numbers[name], self.changed[name] = false, false, true
end

-- The same for many fields. Those that are known to be missing cost nothing.
function State:unset_all(names)
  local values = self.values
  for i = 1, #names do
    if values[names[i]] ~= false then self:unset(names[i]) end
  end
end

-- A field that holds a table in msgpack. It is packed only once, however often it changes.
function State:record(name)
  local record = self.records[name]
  if record == nil then return self:get(name) and cmsgpack.unpack(self:get(name)) end
  return record or nil
end

function State:set_record(name, record)
  self.records[name] = record or false
end

-- A field whose lines are `VALUE KEY`, oldest first.
function State:list(name)
  if not self.lists[name] then
    local list = setmetatable({keys = {}, values = {}, places = {}, count = 0, start = 1}, List)
    for value, key in string.gmatch(self:get(name) or '', '(%S+) ([^\n]*)\n') do list:put(key, value) end
    list.changed, self.lists[name] = false, list
  end
  return self.lists[name]
end

local function encode_tables(self)
  for name, list in pairs(self.lists) do
    if list.changed then self:set(name, list:text()) end
  end
  for name, record in pairs(self.records) do self:set(name, record and cmsgpack.pack(record) or nil) end
end

-- The changed fields, with false for a removed one. `State:apply` makes the same changes in another call.
function State:changes()
  encode_tables(self)
  local changes = {}
  for name in pairs(self.changed) do changes[name] = self.values[name] end
  return changes
end

function State:apply(changes)
  self.numbers, self.lists, self.records = {}, {}, {}
  for name, value in pairs(changes) do self.values[name], self.changed[name] = value, true end
end

-- Add the commands that store the changes.
function State:add_writes(commands)
  encode_tables(self)
  local set, unset, full_unsets = {'HSET', self.key}, {'HDEL', self.key}, {}
  for name in pairs(self.changed) do
    if self.values[name] then
      set[#set + 1], set[#set + 2] = name, self.values[name]
      if #set > MOST_WORDS then commands[#commands + 1], set = set, {'HSET', self.key} end
    else
      unset[#unset + 1] = name
      if #unset > MOST_WORDS then full_unsets[#full_unsets + 1], unset = unset, {'HDEL', self.key} end
    end
  end
  -- In this order the hash is never empty: while a Cluster slot moves, a script cannot make a key again.
  if #set > 2 then commands[#commands + 1] = set end
  if #unset > 2 then commands[#commands + 1] = unset end
  for _, command in ipairs(full_unsets) do commands[#commands + 1] = command end
end

function List:get(key)
  return self.values[key]
end

function List:remove(key)
  if not self.values[key] then return false end
  self.values[key], self.places[key], self.count, self.changed = nil, nil, self.count - 1, true
  return true
end

-- A removed key keeps its place, which each iteration has to pass, until there are many such.
local function compact(list)
  local keys = {}
  for key in list:each() do
    keys[#keys + 1] = key
    list.places[key] = #keys
  end
  list.keys, list.start = keys, 1
end

function List:put(key, value)
  self:remove(key)
  if #self.keys > 2 * self.count + 16 then compact(self) end
  self.keys[#self.keys + 1] = key
  self.values[key], self.places[key], self.count, self.changed = value, #self.keys, self.count + 1, true
end

-- Iterates over keys and values, oldest first.
function List:each()
  while self.start <= #self.keys and self.places[self.keys[self.start]] ~= self.start do
    self.start = self.start + 1
  end
  local place = self.start - 1
  return function()
    while place < #self.keys do
      place = place + 1
      local key = self.keys[place]
      if self.places[key] == place then return key, self.values[key] end
    end
  end
end

function List:text()
  local lines = {}
  for key, value in self:each() do lines[#lines + 1] = value .. ' ' .. key .. '\n' end
  return #lines > 0 and table.concat(lines) or nil
end

return State
