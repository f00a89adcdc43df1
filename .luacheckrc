-- Redis runs Lua 5.1.
std = "lua51"
read_globals = { "redis", "KEYS", "ARGV" }
max_line_length = 100

-- common.lua is put in front of the scripts that use its two functions.
files["**/common.lua"].ignore = { "211/clock", "211/draw" }
files["**/enter.lua"].read_globals = { "clock", "draw" }
files["**/queue.lua"].read_globals = { "clock", "draw" }

-- Declarations for lua-language-server.
files["**/*.d.lua"] = { globals = { "redis", "KEYS", "ARGV", "clock", "draw" }, unused_args = false }
