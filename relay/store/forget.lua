-- Take the sessions in ARGV out of the index.

for _, name in ipairs(ARGV) do forget(name) end
