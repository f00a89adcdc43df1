-- Renews or removes exclusive holders whom no one waits for, and leaves the others for queue.lua.
--
-- KEYS: each ticket's lock.
-- ARGV: each ticket's `dlock:only <id>`, joined; and their lease, or nothing to remove them.
-- Reply: zero; or, if any ticket was left, that and then their numbers.

local KEYS, call, find, sub = KEYS, redis.call, string.find, string.sub
local heads, lease = ARGV[1], ARGV[2]
local width = #heads / #KEYS

---@type any[] each lock's value or false, overwritten from the front by the keys to delete
local found = call('MGET', unpack(KEYS))
local freed = 0
---@type integer[]?
local left
for ticket = 1, #KEYS do
  local value, head = found[ticket], sub(heads, (ticket - 1) * width + 1, ticket * width)
  if not value or find(value, head, 1, true) ~= 1 then
    left = left or { 0 }
    left[#left + 1] = ticket
  elseif lease then
    call('PEXPIRE', KEYS[ticket], lease)
  else
    freed = freed + 1
    found[freed] = KEYS[ticket]
  end
end
if freed > 0 then
  call('DEL', unpack(found, 1, freed))
end
return left or 0
