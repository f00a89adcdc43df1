-- Removes, renews and grants exclusive tickets that have their key to themselves. It leaves any
-- other ticket untouched, for queue.lua.
--
-- KEYS: the counter; each ticket's lock, removals first, then renewals, then entries; and each
--       entry's queue.
-- ARGV: the client; the number of removals, of renewals and of entries; each ticket's
--       `dlock:only <id>`, joined; then the last ticket, lease and holder of each run of renewals
--       and entries that share the latter two.
-- Reply: the order of every grant, then the number of each ticket that was left.

local KEYS, ARGV, call, try = KEYS, ARGV, redis.call, redis.pcall
local find, sub = string.find, string.sub
local WIDTH = #'dlock:only ' + 32

local removals = ARGV[2] + 0
local held = removals + ARGV[3]
local all = held + ARGV[4]
local heads = ARGV[5]
local reply = { '0' }

---@type (string|false)[]
local values = held > 0 and call('MGET', unpack(KEYS, 2, held + 1)) or {}

---@param ticket integer
---@return boolean
local function holds_alone(ticket)
  local value = values[ticket]
  return value and find(value, sub(heads, (ticket - 1) * WIDTH + 1, ticket * WIDTH), 1, true) == 1
end

if removals > 0 then
  local freed, count = {}, 0
  for ticket = 1, removals do
    if holds_alone(ticket) then
      count = count + 1
      freed[count] = KEYS[ticket + 1]
    else
      reply[#reply + 1] = ticket
    end
  end
  if count > 0 then
    call('DEL', unpack(freed))
  end
end
if all == removals then
  return reply
end

local micros, now = common.clock()
local drawn, queues = false, false
if all > held then
  -- A failure, as when memory is full, is left for queue.lua to report against the entries alone.
  local order
  drawn, order = pcall(common.draw, micros)
  reply[1] = drawn and order or '0'
  -- A key can be free while tickets wait for it, when its holder has expired or was foreign.
  queues = call('EXISTS', unpack(KEYS, all + 2)) > 0
end

local first = removals + 1
for run = 6, #ARGV, 3 do
  local last, deadline = ARGV[run] + 0, common.digits(now + ARGV[run + 1])
  local rest = table.concat({ '', ARGV[1], 'x', common.digits(now), reply[1], ARGV[run + 2] }, ' ')
  for ticket = first, last do
    local done
    if ticket <= held then
      done = holds_alone(ticket) and call('PEXPIREAT', KEYS[ticket + 1], deadline) == 1
    elseif drawn and not (queues and call('EXISTS', KEYS[ticket + all - held + 1]) == 1) then
      local value = sub(heads, (ticket - 1) * WIDTH + 1, ticket * WIDTH) .. rest
      done = not try('SET', KEYS[ticket + 1], value, 'NX', 'GET', 'PXAT', deadline)
    end
    if not done then
      reply[#reply + 1] = ticket
    end
  end
  first = last + 1
end
return reply
