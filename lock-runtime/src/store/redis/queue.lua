-- One key's queue: the copy of `store::Queue` that runs on the server. It makes no Redis call.

local WAITER_TTL, OWNER_DIGITS = 1000000, 32

local function digits(number)
  return string.format('%.0f', number)
end

-- The live entries of a value, or nil if the value is not a queue of this format. An entry has only
-- its `line` and what the grant rule reads, until it is parsed in full.
local function decode(value, now)
  if string.sub(value, 1, #FORMAT) ~= FORMAT then
    return nil
  end
  local queue, at = {}, #FORMAT + 1
  while at <= #value do
    local _, last, mode, state, expires =
      string.find(value, '^ %d+ (%w+) (%a+) %d+ %d+ (%d+) ', at + OWNER_DIGITS)
    if not last then
      return nil
    end
    local line_end = string.find(value, '\n', last, true) or #value + 1
    expires = tonumber(expires)
    if expires > now then
      local line = string.sub(value, at, line_end - 1)
      queue[#queue + 1] = {
        line = line, owner = string.sub(line, 1, OWNER_DIGITS),
        mode = mode, state = state, expires = expires,
      }
    end
    at = line_end + 1
  end
  return queue
end

-- Parses the remaining fields, so that the entry can be changed and encoded again.
local function parse_fully(entry)
  if entry.line then
    local _, last
    _, last, entry.at_least, entry.token, entry.since =
      string.find(entry.line, '^ (%d+) %w+ %a+ (%d+) (%d+) %d+ ', OWNER_DIGITS + 1)
    entry.label, entry.line = string.sub(entry.line, last + 1), nil
  end
  return entry
end

-- The value, and when its last entry expires.
local function encode(queue)
  local lines, expires = {}, 0
  for place = 1, #queue do
    local entry = queue[place]
    lines[place] = entry.line or entry.owner .. ' ' .. entry.at_least .. ' ' .. entry.mode .. ' '
      .. entry.state .. ' ' .. entry.token .. ' ' .. entry.since .. ' ' .. digits(entry.expires)
      .. ' ' .. entry.label
    expires = math.max(expires, entry.expires)
  end
  return FORMAT .. table.concat(lines, '\n'), expires
end

local function find(queue, owner)
  for place = 1, #queue do
    if queue[place].owner == owner then
      return place, parse_fully(queue[place])
    end
  end
end

-- The grant rule. A counted entry's mode is its number of permits.
local function admits(queue, place)
  local mode = queue[place].mode
  if mode == 'exclusive' or (mode ~= 'shared' and place > tonumber(mode)) then
    return place == 1
  end
  for ahead = 1, place - 1 do
    local other = queue[ahead].mode
    if other == 'exclusive' or (other == 'shared') ~= (mode == 'shared') then
      return false
    end
  end
  return true
end

-- Returns nothing for a grant, 'paused' if only the lack of a token prevents one, or else 'busy' and
-- the time until the first entry ahead expires.
local function acquire(queue, owner, terms, now, token)
  local place = find(queue, owner)
  local is_new = not place
  if is_new then
    place = #queue + 1
    queue[place] = {
      owner = owner, at_least = '0', mode = terms.mode, state = 'waiting', token = '0',
      since = '0', label = terms.label,
    }
  end
  local entry = queue[place]
  if admits(queue, place) then
    if not token then
      if is_new then
        queue[place] = nil
      end
      return 'paused'
    end
    if entry.state == 'waiting' then
      entry.state, entry.expires = 'held', 0
    end
    entry.at_least, entry.token, entry.since = terms.at_least, token, digits(now)
    entry.expires = math.max(entry.expires, now + terms.life)
    return nil
  end
  entry.expires = now + WAITER_TTL
  if is_new and terms.if_busy == 'leave' then
    queue[place] = nil
  end
  local first = math.huge
  for ahead = 1, place - 1 do
    first = math.min(first, queue[ahead].expires)
  end
  return 'busy', first - now
end

local function renew(queue, owner, lease, now)
  local _, entry = find(queue, owner)
  if not entry or entry.state ~= 'held' then
    return false
  end
  entry.expires = math.max(entry.expires, now + lease)
  return true
end

local function remove(queue, owner, keeps_minimum, now)
  local place, entry = find(queue, owner)
  if not place then
    return
  end
  local minimum_ends = tonumber(entry.since) + tonumber(entry.at_least)
  if keeps_minimum and entry.at_least ~= '0' and minimum_ends > now then
    entry.state, entry.expires = 'ending', minimum_ends
  else
    table.remove(queue, place)
  end
end

local function revoke(queue)
  local revoked = 0
  for _, entry in ipairs(queue) do
    if entry.state ~= 'waiting' then
      parse_fully(entry).state, revoked = 'ending', revoked + 1
    end
  end
  return revoked
end

