-- What both scripts share. KEYS[1] is the counter, and ARGV[1] names the calling client.

local common = {}

---Writes a whole number in full. Lua's own conversion keeps only 14 digits.
---@param number number
---@return string
function common.digits(number)
  return string.format('%.0f', number)
end

---@return number microseconds
---@return number milliseconds
function common.clock()
  local time = redis.call('TIME')
  local micros = time[1] * 1000000 + time[2]
  return micros, math.floor(micros / 1000)
end

---Draws a grant's order: the clock, or the last order plus one if that is larger.
---@param micros number
---@return string
function common.draw(micros)
  local order = common.digits(micros)
  local last = tonumber(redis.call('SET', KEYS[1], order, 'GET')) or 0
  if last >= micros then
    order = common.digits(last + 1)
    redis.call('SET', KEYS[1], order)
  end
  return order
end

return common
