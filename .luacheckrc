-- Redis runs Lua 5.1. `common` is the table that common.lua returns.
std = "lua51"
read_globals = { "redis", "KEYS", "ARGV", "common" }
max_line_length = 100
