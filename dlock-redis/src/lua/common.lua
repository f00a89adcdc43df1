-- What enter.lua and queue.lua share. KEYS[1] is the counter.

---Reads the server's clock as text, since Lua would write such a number with only 14 digits.
---@return string microseconds
local function clock()
  local time = redis.call('TIME')
  local micros = time[2]
  return time[1] .. (#micros == 6 and micros or string.sub('00000' .. micros, -6))
end

---Draws a grant's order: the clock, or the last order plus one if that is larger.
---@param micros string
---@return string
local function draw(micros)
  local last = redis.call('SET', KEYS[1], micros, 'GET') or ''
  -- Comparing texts is much faster than reading numbers this long.
  if #last == #micros and last < micros or (tonumber(last) or 0) < micros + 0 then
    return micros
  end
  local order = string.format('%.0f', last + 1)
  redis.call('SET', KEYS[1], order)
  return order
end
