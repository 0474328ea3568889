"""Reading a session. Whatever reads entries goes through `Pager`."""
