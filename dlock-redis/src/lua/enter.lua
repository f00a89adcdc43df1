-- Grants tickets whose keys are free, and leaves the others for queue.lua.
--
-- KEYS: the counter, each ticket's lock, and each ticket's queue.
-- ARGV: each ticket's `dlock:only <id>`; then their lease, client, mode and holder.
-- Reply: the order of the grants; or, if any ticket was left, that and then their numbers.

local KEYS, ARGV, try = KEYS, ARGV, redis.pcall
local count = (#KEYS - 1) / 2
local lease, client, mode, holder = unpack(ARGV, count + 1)

local micros = clock()
local order = draw(micros)
local entered = string.sub(micros, 1, -4)
local rest = ' ' .. client .. ' ' .. mode .. ' ' .. entered .. ' ' .. order .. ' ' .. holder
-- A key can be free while tickets wait for it, when its holder has expired or was foreign.
local queues = redis.call('EXISTS', unpack(KEYS, count + 2)) > 0

---@type (string|integer)[]?
local left
for ticket = 1, count do
  if
    queues and try('EXISTS', KEYS[count + ticket + 1]) ~= 0
    or try('SET', KEYS[ticket + 1], ARGV[ticket] .. rest, 'NX', 'GET', 'PX', lease)
  then
    left = left or { order }
    left[#left + 1] = ticket
  end
end
return left or order
