-- What the requests that `batch.lua` has left all need: the time, and reading, saving and waking.

if not now then
  local clock = call('TIME')
  now = clock[1] * 1000000 + clock[2]
end

local OWNER_DIGITS = 32
local has_written = token

local function digits(number)
  return string.format('%.0f', number)
end

-- Of the line that starts at `at`: the mode, state and expiry, where the label starts, and where the
-- next line does. Nothing if it is no entry.
local function read_line(value, at)
  local _, last, mode, state, expires =
    string.find(value, '^ %d+ (%w+) (%a+) %d+ %d+ (%d+) ', at + OWNER_DIGITS)
  if last then
    local after = string.find(value, '\n', last, true) or #value + 1
    return mode, state, tonumber(expires), last + 1, after + 1
  end
end

-- `expires` is that of the last entry.
local function save(key, value, expires)
  local ttl = digits(math.ceil((expires - now) / 1000))
  -- A server that is out of memory refuses SET only as a script's first write.
  has_written = has_written or call('PEXPIRE', key, ttl)
  call('SET', key, value, 'PX', ttl)
end

-- A user without channel rights may not publish. The waiter's poll makes up for that.
local function wake(owner, key)
  redis.pcall('PUBLISH', 'lock-runtime:' .. string.sub(owner, 1, 16), key)
end

