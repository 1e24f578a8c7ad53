-- Carries out the requests that `batch.lua` has left, on their keys' decoded queues.

if not now then
  local clock = call('TIME')
  now = clock[1] * 1000000 + clock[2]
end

local has_written = token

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

local reply = { token or 0 }

local function report(request, outcome, number, text)
  local at = #reply
  reply[at + 1], reply[at + 2], reply[at + 3], reply[at + 4] =
    request, outcome, number or 0, text or ''
end

-- A queue is decoded once, however many requests name it, and saved when the batch ends.
local queues, opened = {}, {}

-- The key's queue, or nil if the key is missing or foreign.
local function open(key)
  if not queues[key] then
    local value = redis.pcall('GET', key)
    if value and not is_wrong_type(value) then
      queues[key] = decode(value, now)
      opened[#opened + 1] = queues[key] and key
    end
  end
  return queues[key]
end

for at = 1, count, 3 do
  local request, run, owner = left[at], left[at + 1], ARGV[left[at + 2]]
  local action, key = ARGV[run], KEYS[request]
  local queue = action ~= 'inspect' and open(key)
  if action == 'acquire' and queue then
    local at_least, mode, life, _, label, if_busy = unpack(ARGV, run + 2, run + 7)
    local terms = { at_least = at_least, mode = mode, life = life, label = label, if_busy = if_busy }
    local refusal, expires_in = acquire(queue, owner, terms, now, token_digits)
    if refusal then
      report(request, refusal, expires_in)
    end
  elseif action == 'acquire' then
    local ttl = call('PTTL', key)
    report(request, ttl == -2 and 'paused' or 'foreign', ttl)
  elseif action == 'renew' then
    if not (queue and renew(queue, owner, ARGV[run + 2], now)) then
      report(request, 'gone')
    end
  elseif action == 'revoke' then
    report(request, 'revoked', revoke(queue or {}))
  elseif action == 'inspect' then
    -- Reads only the start of a foreign value, which may be huge.
    local ttl = call('PTTL', key)
    if ttl == -2 then
      report(request, 'gone')
    elseif call('TYPE', key).ok == 'string' and call('GETRANGE', key, 0, #FORMAT - 1) == FORMAT then
      report(request, 'queue', now, call('GET', key))
    else
      report(request, 'foreign', ttl)
    end
  elseif queue then
    remove(queue, owner, action == 'release', now)
    queue.shortened = true
  end
end

for _, key in ipairs(opened) do
  local queue = queues[key]
  if #queue == 0 then
    call('DEL', key)
  else
    save(key, encode(queue))
  end
  for place = 1, queue.shortened and #queue or 0 do
    if queue[place].state == 'waiting' and admits(queue, place) then
      wake(queue[place].owner, key)
    end
  end
end

return reply
