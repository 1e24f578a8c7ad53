-- Turns a token counter into a hash that expires with the recovery pause. Every version of the lock
-- script reads the counter with GET before it grants, so this also stops clients that do not read
-- the marker.
--
-- KEYS   the counter
-- ARGV   the milliseconds left of the pause

local counter, left = KEYS[1], ARGV[1]
local last_token = redis.pcall('GET', counter)
if type(last_token) == 'table' then
  if redis.call('PTTL', counter) < tonumber(left) then
    redis.call('PEXPIRE', counter, left)
  end
  return
end

-- After the pause, tokens start from the clock. A counter that is further ahead must be kept.
if (tonumber(last_token) or 0) >= redis.call('TIME')[1] * 1000000 + left * 1000 then
  return
end

redis.call('DEL', counter)
if redis.pcall('HSET', counter, 'paused', 1) == 1 then
  redis.call('PEXPIRE', counter, left)
elseif last_token then
  -- The user lacks the right to HSET.
  redis.call('SET', counter, last_token)
end
