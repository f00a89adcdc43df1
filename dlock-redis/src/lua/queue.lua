-- Every operation on a key in any state. docs/redis.md describes what is stored.
--
-- KEYS: the counter; then each operation's lock, queue, waiters, holders, tickets and mark.
-- ARGV: the client; then each operation's name, subject, milliseconds, mode and holder.
-- Reply: for each operation, whether the other scripts would be wasted on its key, and an Answer.

---@alias Answer { [1]: string, [2]: any, [3]: string? } a kind, a detail and a holder

---@class Ticket
---@field id string
---@field client string whom to tell, or MUTE
---@field mode string `x`, `s` or a number of permits
---@field entered string milliseconds
---@field order string WAITING until it is granted
---@field holder string

local call = redis.call
local MUTE, WAITING, POLL = '-', '0', -1
local micros = clock()
local millis = string.sub(micros, 1, -4)
local now = millis + 0

---@type string, string, string, string, string, string
local lock, queue, waiters, holders, tickets, mark
---@type 'free'|'foreign'|'only'|'head'|'many'
local state
---@type Ticket? the holder whose record is in the lock
local owner
---@type string? the mode of the holders, when they are many
local group
---@type boolean whether the helper keys may exist
local helpers
---@type number?, number? no waiter's, and no `many` holder's, deadline is earlier; nil with none
local waiting, holding

---@param number number
---@return string
local function digits(number)
  return string.format('%.0f', number)
end

---@param record string|false
---@return Ticket?
local function parse(record)
  local id, client, mode, entered, order, holder =
    string.match(record or '', '^(%x+) (%S+) (%w+) (%d+) (%d+) (.*)$')
  return id
    and { id = id, client = client, mode = mode, entered = entered, order = order, holder = holder }
end

---@param t Ticket
---@return string
local function record(t)
  return table.concat({ t.id, t.client, t.mode, t.entered, t.order, t.holder }, ' ')
end

---@param id string
---@return Ticket?
local function find(id)
  if owner and owner.id == id then
    return owner
  end
  return helpers and parse(call('HGET', tickets, id)) or nil
end

---@param set string
---@param rank '0'|'-1' the lowest or the highest, as text since Redis is slow to write a number
---@return string? score
local function edge(set, rank)
  return call('ZRANGE', set, rank, rank, 'WITHSCORES')[2]
end

---Tells a ticket's client of its grant or, with no order, of its removal.
---@param ticket Ticket
---@param order string?
local function tell(ticket, order)
  if ticket.client ~= MUTE then
    local news = ticket.id .. ' ' .. (order or 'gone') .. ' ' .. lock
    redis.pcall('PUBLISH', 'dlock:' .. ticket.client, news)
  end
end

local function read()
  local value = redis.pcall('GET', lock)
  state, owner, group = value and 'foreign' or 'free', nil, nil
  if type(value) == 'string' then
    local kind, rest = string.match(value, '^dlock:(%l+) (.*)$')
    owner = (kind == 'only' or kind == 'head') and parse(rest) or nil
    group = kind == 'many' and string.match(rest, '^%w+$') or nil
    state = (owner or group) and kind or state
  end
  helpers = state == 'head' or state == 'many' or call('EXISTS', queue, holders) > 0
end

local function free()
  call('DEL', lock)
  state, owner, group, holding = 'free', nil, nil, nil
end

---@param id string
local function drop_waiter(id)
  call('ZREM', queue, id)
  call('ZREM', waiters, id)
  call('HDEL', tickets, id)
end

---@param id string
local function drop_holder(id)
  call('ZREM', holders, id)
  call('HDEL', tickets, id)
end

---Drops the tickets whose deadlines are at most `limit`.
---@param set string
---@param limit number
---@param drop fun(id: string)
---@return number? earliest of the others' deadlines
local function expire(set, limit, drop)
  local earliest = tonumber(edge(set, '0'))
  if not earliest or earliest > limit then
    return earliest
  end
  for _, id in ipairs(call('ZRANGEBYSCORE', set, '-inf', limit)) do
    drop(id)
  end
  return tonumber(edge(set, '0'))
end

---Drops expired tickets, and holders whose lock someone has deleted or overwritten.
local function sweep()
  waiting = helpers and expire(waiters, now, drop_waiter) or nil
  holding = helpers and state ~= 'head' and expire(holders, group and now or math.huge, drop_holder)
    or nil
  if group and not holding then
    free()
  end
end

---@param mode string
---@return boolean
local function admits(mode)
  return state == 'free'
    or mode == group and (mode == 's' or call('ZCARD', holders) < tonumber(mode))
end

---Makes the helper keys last until then at least. They expire together, since a record that
---outlived its sorted set would never be swept, and would pass for a live ticket.
---@param deadline string
local function keep(deadline)
  local last = call('PEXPIRETIME', tickets)
  deadline = last > deadline + 0 and digits(last) or deadline
  for _, key in ipairs({ queue, waiters, holders, tickets }) do
    call('PEXPIREAT', key, deadline)
  end
end

---Puts a ticket's deadline in its sorted set.
---@param ticket Ticket
---@param deadline string
local function schedule(ticket, deadline)
  if ticket.order == WAITING then
    call('ZADD', waiters, deadline, ticket.id)
    waiting = math.min(waiting or math.huge, deadline + 0)
  else
    call('ZADD', holders, deadline, ticket.id)
    holding = math.min(holding or math.huge, deadline + 0)
  end
end

---Stores a ticket in the helper keys.
---@param ticket Ticket
---@param deadline string
local function store(ticket, deadline)
  schedule(ticket, deadline)
  call('HSET', tickets, ticket.id, record(ticket))
  keep(deadline)
  if ticket.client == MUTE then
    call('HSET', tickets, MUTE, '')
  end
  helpers = true
end

---@param ticket Ticket
---@param deadline string
local function grant(ticket, deadline)
  ticket.order = draw(micros)
  if ticket.mode == 'x' then
    state, owner = waiting and 'head' or 'only', ticket
    call('SET', lock, 'dlock:' .. state .. ' ' .. record(ticket), 'PXAT', deadline)
  else
    if state == 'free' then
      state, group = 'many', ticket.mode
      call('SET', lock, 'dlock:many ' .. group, 'PXAT', deadline)
    end
    store(ticket, deadline)
  end
end

---Moves a lone shared or permit holder into the helper keys, so that others can join it or wait.
local function share()
  if owner and owner.mode ~= 'x' then
    store(owner, digits(call('PEXPIRETIME', lock)))
    state, group = 'many', owner.mode
    owner = nil
    call('SET', lock, 'dlock:many ' .. group, 'KEEPTTL')
  end
end

---Grants the lock to the front of the queue, for as long as there is room.
local function advance()
  while waiting and not owner do
    ---@type string?, string?
    local id, second = unpack(call('ZRANGE', queue, '0', '1'))
    local ticket = id and find(id)
    if ticket and not admits(ticket.mode) then
      return
    end
    waiting = second and waiting
    if id then
      local deadline = call('ZSCORE', waiters, id)
      drop_waiter(id)
      if ticket and deadline then
        grant(ticket, deadline)
        tell(ticket, ticket.order)
      end
    end
  end
end

---Makes the lock expire with its last holder, or ends the helper keys if they have no ticket.
local function tidy()
  if group then
    local last = edge(holders, '-1') or millis
    -- An earlier operation of this script deletes the lock if its last deadline passes meanwhile.
    if call('PEXPIREAT', lock, last) == 0 then
      call('SET', lock, 'dlock:many ' .. group, 'PXAT', last)
    end
  elseif waiting and state == 'only' then
    state = 'head'
    call('SETRANGE', lock, #'dlock:', state)
  elseif helpers and not waiting then
    helpers = false
    call('DEL', queue, waiters, holders, tickets)
  end
end

---@return string?
local function who_holds()
  local ticket = owner or group and find(call('ZRANGE', holders, '0', '0')[1])
  return ticket and ticket.holder or state == 'foreign' and 'another client' or nil
end

---@param ticket Ticket?
---@return Answer
local function standing(ticket)
  if not ticket then
    return { 'absent', 0, who_holds() }
  elseif ticket.order ~= WAITING then
    return { 'granted', ticket.order }
  elseif
    state == 'foreign'
    or owner and owner.client == MUTE
    or call('HEXISTS', tickets, MUTE) == 1
  then
    return { 'queued', POLL, who_holds() }
  end
  -- Deadlines only move later, so nothing that is here now can expire before the earliest.
  local held = holding or call('PEXPIRETIME', lock)
  return { 'queued', math.max(math.min(held, waiting or held) - now, 0) + 1, who_holds() }
end

---@param ticket Ticket
local function remove(ticket)
  if ticket == owner then
    free()
  elseif ticket.order == WAITING then
    drop_waiter(ticket.id)
    waiting = call('EXISTS', queue) == 1 and waiting or nil
  else
    drop_holder(ticket.id)
    if call('EXISTS', holders) == 0 then
      free()
    end
  end
end

---@param yes any
---@return Answer
local function verdict(yes)
  return { yes and 'yes' or 'no' }
end

---Each is called with a subject, milliseconds, a mode and a holder, and takes those that it needs.
local operations = {}

---@param id string
---@param lease number
---@return Answer
function operations.renew(id, lease)
  advance()
  local ticket, deadline = find(id), digits(now + lease)
  if ticket and ticket == owner then
    call('PEXPIREAT', lock, deadline)
  elseif ticket then
    -- A server whose memory is full refuses ZADD unless the script has already written.
    keep(deadline)
    schedule(ticket, deadline)
  end
  return standing(ticket)
end

---@param waits boolean whether a ticket that is not granted joins the queue
---@return fun(id: string, lease: number, mode: string, holder: string): Answer
local function entry(waits)
  return function(id, lease, mode, holder)
    if find(id) then
      return operations.renew(id, lease)
    end
    local ticket = { id = id, client = ARGV[1], mode = mode, holder = holder, order = WAITING }
    ticket.entered = millis
    share()
    advance()
    if not waiting and admits(mode) then
      grant(ticket, digits(now + lease))
    elseif waits then
      call('ZADD', queue, (edge(queue, '-1') or 0) + 1, id)
      store(ticket, digits(now + lease))
    else
      return standing(nil)
    end
    return standing(ticket)
  end
end

operations.enter, operations.try = entry(true), entry(false)

---@param id string
---@return Answer
function operations.remove(id)
  local ticket = find(id)
  if ticket then
    remove(ticket)
  end
  advance()
  return verdict(ticket)
end

---@param order string
---@return Answer
function operations.force(order)
  for _, id in ipairs(owner and { owner.id } or call('ZRANGE', holders, 0, -1)) do
    local ticket = find(id)
    if ticket and ticket.order == order then
      tell(ticket, nil)
      return operations.remove(id)
    end
  end
  return verdict(false)
end

---@param id string
---@param span number
---@return Answer
function operations.mark(id, span)
  if find(id) then
    call('SET', mark, id, 'PXAT', digits(math.max(now + span + 1, call('PEXPIRETIME', mark))))
  elseif call('GET', mark) == id then
    -- A repeat must write too, or waiting for the replicas would prove nothing.
    call('PEXPIREAT', mark, digits(call('PEXPIRETIME', mark)))
  end
  return verdict(call('GET', mark) == id)
end

---@param id string
---@param span number
---@return Answer
function operations.finish(id, span)
  local answer = operations.mark(id, span)
  operations.remove(id)
  return answer
end

---Gives each ticket's holder, mode, order, age and lease left, with -1 for what is not known.
---@return Answer
function operations.inspect()
  advance()
  local rows = {}
  ---@param ticket Ticket?
  ---@param deadline number|string
  local function add(ticket, deadline)
    rows[#rows + 1] = ticket
      and { ticket.holder, ticket.mode, ticket.order, now - ticket.entered, deadline - now }
  end
  if state == 'foreign' then
    rows[1] = { who_holds(), 'x', -1, -1, call('PTTL', lock) }
  end
  add(owner, call('PEXPIRETIME', lock))
  for members, deadlines in pairs({ [holders] = holders, [queue] = waiters }) do
    for _, id in ipairs(call('ZRANGE', members, 0, -1)) do
      add(find(id), call('ZSCORE', deadlines, id))
    end
  end
  return { 'tickets', rows }
end

---@type string? the lock that the variables above describe
local known

---@param name string
---@param subject string
---@param span string
---@param mode string
---@param holder string
---@return Answer
local function run(name, subject, span, mode, holder)
  if lock ~= known then
    read()
    sweep()
  end
  local answer = operations[name](subject, span + 0, mode, holder)
  tidy()
  return answer
end

local replies = {}
for index = 0, (#KEYS - 1) / 6 - 1 do
  lock, queue, waiters, holders, tickets, mark = unpack(KEYS, index * 6 + 2, index * 6 + 7)
  ---@type boolean, any
  local ok, result = pcall(run, unpack(ARGV, index * 5 + 2, index * 5 + 6))
  known = ok and lock or nil
  local answer = ok and result or { 'error', result.err or tostring(result) }
  local alone = state == 'free' or state == 'only' and answer[1] == 'granted'
  replies[index + 1] = { alone and 0 or 1, answer[1], answer[2] or 0, answer[3] or false }
end
return replies
