-- Passes an exclusive key on: its first entry leaves to an exclusive waiter, or is that waiter and
-- asks. Both change only the first line, so the queue is not decoded. Every process that waits for
-- the key waits for these two steps.

-- The values that were read here, for the requests that stay left.
local fetched = {}

-- Returns whether it has carried out the request.
local function pass_on(request, run, owner)
  local key = KEYS[request]
  local acquires = ARGV[run] == 'acquire' and ARGV[run + 3] == 'exclusive'
  local value = ending[request] or acquires and call('MGET', key)[1]
  local head = FORMAT .. owner
  fetched[key] = value
  if not value or string.sub(value, 1, #head) ~= head then
    return false
  end
  local mode, state, expires, label_at, second_at = read_line(value, #FORMAT + 1)
  if mode ~= 'exclusive' then
    return false
  end
  if not acquires then
    mode, state, expires = read_line(value, second_at)
  end
  if mode ~= 'exclusive' or state ~= 'waiting' or expires <= now then
    return false
  end
  local last, at = 0, second_at
  while at <= #value do
    local _, _, expires, _, next_at = read_line(value, at)
    if not expires then
      return false
    end
    last, at = math.max(last, expires), next_at
  end
  if acquires then
    expires = now + ARGV[run + 4]
    save(key, head .. ' ' .. ARGV[run + 2] .. ' exclusive held ' .. token_digits
      .. string.format(' %.0f %.0f ', now, expires) .. string.sub(value, label_at),
      math.max(last, expires))
  else
    save(key, FORMAT .. string.sub(value, second_at), last)
    wake(string.sub(value, second_at, second_at + OWNER_DIGITS - 1), key)
  end
  return true
end

-- A key with several requests is left to be taken in their order.
local has_one, kept = {}, 0
for at = 1, count, 3 do
  has_one[KEYS[left[at]]] = has_one[KEYS[left[at]]] == nil
end
for at = 1, count, 3 do
  if not (has_one[KEYS[left[at]]] and pass_on(left[at], left[at + 1], ARGV[left[at + 2]])) then
    left[kept + 1], left[kept + 2], left[kept + 3] = left[at], left[at + 1], left[at + 2]
    kept = kept + 3
  end
end
count = kept

if count == 0 then
  return token or 0
end

