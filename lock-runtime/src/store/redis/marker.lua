-- Reads the marker, creates it if it is missing, and starts a recovery pause if one is due.
-- `recovery.rs` explains the scheme.
--
-- KEYS   the marker
-- ARGV   the server's run id; the marker's `created` as the client last saw it, or ''; when to pause
--        although the marker has survived ('always', 'if-new-process' or 'never'); the length of a
--        pause; and the least that must be left of a pause that is due
-- Reply  the marker, the time from its `since`, what is left of the pause, and 1 if this call made
--        the pause longer
--
-- The marker is `created since paused_until run_id`, where `since` is when a client first found it
-- in the process with that run id. Times are milliseconds on the server's clock.

local run_id, known, condition, pause, at_least = unpack(ARGV)
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.ceil(clock[2] / 1000)

local stored = redis.call('GET', KEYS[1])
local created, since, paused_until, stored_run_id =
  string.match(stored or '', '^(%d+) (%d+) (%d+) (.*)$')
if not created then
  created, since, paused_until, stored_run_id = tostring(now), now, 0, run_id
end
paused_until = tonumber(paused_until)

local is_new_process = stored_run_id ~= run_id
if is_new_process then
  since = now
end

local earlier_end = paused_until
if (known ~= '' and known ~= created) or condition == 'always'
  or (condition == 'if-new-process' and is_new_process) then
  -- The loss happened before `since`, so a client that notices it late does not start over.
  paused_until = math.max(paused_until, since + pause)
  if at_least ~= '0' then
    paused_until = math.max(paused_until, now + at_least)
  end
end

local marker = string.format('%s %.0f %.0f %s', created, since, paused_until, run_id)
if marker ~= stored then
  redis.call('SET', KEYS[1], marker)
end
local left = math.max(paused_until - now, 0)
local is_extended = left > 0 and paused_until > earlier_end
return { marker, math.max(now - since, 0), left, is_extended and 1 or 0 }
